"""Validates, compares and generates passphrases. The rules apply only to new passphrases."""

import secrets
import unicodedata

from models_onnx.errors import LmicError

MIN_PASSPHRASE_LENGTH = 12
# This omits the letters and digits that look alike in handwriting.
_ALPHABET = "abcdefghjkmnpqrstuvwxyz23456789"


def validate_new_passphrase(passphrase: str) -> None:
    if any(
        character == "\ufeff"
        or (unicodedata.category(character) in ("Cc", "Cs") and character != "\t")
        for character in passphrase
    ):
        raise LmicError(
            "the new passphrase holds characters that cannot be typed",
            hint="give it as one line of plain UTF-8 text",
        )
    if len(unicodedata.normalize("NFC", passphrase).strip()) < MIN_PASSPHRASE_LENGTH:
        raise LmicError(
            f"the new passphrase is shorter than {MIN_PASSPHRASE_LENGTH} characters",
            hint="choose several random words, or take the one that the prompt offers",
        )


def is_same_passphrase(first: str, second: str) -> bool:
    """Compare passphrases, ignoring Unicode form, case and whitespace, which are easy to guess."""
    return _normalize_passphrase(first) == _normalize_passphrase(second)


def _normalize_passphrase(passphrase: str) -> str:
    # The environment gives undecodable bytes as surrogates, and the KDF sees the bytes.
    text = passphrase.encode(errors="surrogateescape").decode(errors="replace")
    folded = unicodedata.normalize("NFKD", text).casefold()
    return "".join(unicodedata.normalize("NFKD", folded).split())


def generate_passphrase() -> str:
    """Return five random groups of four characters, which have 99 bits of entropy."""
    return "-".join("".join(secrets.choice(_ALPHABET) for _ in range(4)) for _ in range(5))
