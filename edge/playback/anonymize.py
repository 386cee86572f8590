"""The voice conversion filter for playback, and the derivation of seeds for named voices."""

import hmac
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from edge.audio.dsp import resample_blocks
from edge.errors import InputError, LmicError
from edge.keys.device_key import DeviceKey
from edge.keys.grant import Grant
from edge.playback.player import AudioFilter
from models_onnx.arrays import Floats


def load_anonymizer(
    print_message: Callable[[str], None] = lambda _: None,
) -> Callable[[bytes | None], AudioFilter]:
    """Load the models, and return a function that creates the filter for a voice seed.

    A seed of None selects a random voice. `print_message` reports a model download. A missing model
    raises `LmicError` here, so that no audio is played in the original voice.
    """
    try:
        from models_onnx.anonymizer import backbone
        from models_onnx.anonymizer.frames import SAMPLE_RATE
        from models_onnx.anonymizer.runtime import Anonymizer
    except ImportError as error:
        raise LmicError(
            f"anonymizing needs the anonymize extra ({error})",
            hint="in the checkout, run `pip install '.[anonymize]'`",
        ) from error
    backbone.install_if_missing(print_message)
    anonymizer = Anonymizer()

    def convert_voice(
        seed: bytes | None, chunks: Iterable[Floats], sample_rate: int
    ) -> Iterator[Floats]:
        voice = None if seed is None else anonymizer.pool.draw_voice(seed)
        converted = anonymizer.convert_voice(
            resample_blocks(chunks, sample_rate, SAMPLE_RATE), voice=voice
        )
        return resample_blocks(converted, SAMPLE_RATE, sample_rate)

    return lambda seed: partial(convert_voice, seed)


def derive_voice_seed(key: DeviceKey, name: str) -> bytes:
    """Return the seed of the voice `name`: an HMAC of the normalized name under a secret of `key`.

    Without the key, a voice reveals neither its name nor the key's other voices.
    """
    normalized_name = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
    if not normalized_name:
        raise InputError(
            f"the voice name {name!r} is empty", hint="give a name, such as `witness-1`"
        )
    label = b"lmic/1 voice " + normalized_name.encode(errors="surrogatepass")
    grant = Grant.from_key(key)
    secret = grant.file_key if grant else key.recipient
    # Version 1 keys use the secret directly, since an existing voice must never change.
    if grant or key.version > 1:
        secret = HKDF(SHA256(), 32, None, b"lmic/2 voices").derive(secret)
    return hmac.digest(secret, label, "sha256")
