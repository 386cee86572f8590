import pytest
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from edge.bundle.crypto import (
    RecipientKey,
    SigningKey,
    format_signer,
    generate_keystream,
    is_valid_signature,
    read_signer,
)
from edge.errors import DamagedError, InputError
from tests import independent_reader
from tests.support.containers import SIGNER


@pytest.mark.parametrize("key_class", [SigningKey, RecipientKey])
def test_key_serialization_round_trip(key_class):
    key = key_class.generate()
    assert (
        key_class.from_bytes(key.to_bytes()).public_key
        == key.public_key
        != key_class.generate().public_key
    )
    with pytest.raises(DamagedError, match="bytes instead of"):
        key_class.from_bytes(key.to_bytes()[:-1])


def test_keystream_is_chacha20_with_index_as_nonce():
    key = bytes(range(32))
    for index in 0, 1, 1 << 40:
        # The AEAD of RFC 8439 starts at the second block.
        expected = ChaCha20Poly1305(key).encrypt(index.to_bytes(12), bytes(100), None)[:100]
        assert generate_keystream(key, index, 164)[64:] == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["", "\n", "\r\n", " \t\r\n\r\n"])
def test_read_signer_accepts_encodings_and_whitespace(tmp_path, encoding, ending):
    path = tmp_path / "device.pub"
    path.write_bytes((format_signer(SIGNER.public_key).strip() + ending).encode(encoding))
    assert read_signer(path) == SIGNER.public_key


@pytest.mark.parametrize(
    "data",
    [b"", b"\xff" * 99, format_signer(bytes(31)).encode(), format_signer(bytes(33)).encode()],
)
def test_read_signer_rejects_other_files(tmp_path, data):
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(InputError, match="not a device's public key"):
        read_signer(tmp_path / "a")


@pytest.mark.parametrize(
    "signer_hex",
    [
        "01" + "00" * 31,
        "00" * 32,
        "ec" + "ff" * 30 + "7f",
        "26e8958fc2b227b045c3f489f2ef98f0d5dfac05d3c63339b13802886d53fc05",
        "c7176a703d4dd84fba3c0b760d10670f2a2053fa2c39ccc64ec7fd7792ac037a",
    ],
)
def test_small_order_signer_validates_nothing(signer_hex):
    signer = bytes.fromhex(signer_hex)
    assert independent_reader.has_small_order(signer)
    # With the identity as R and 0 as S, this signature fits one message in eight or more.
    signature = b"\1" + bytes(63)
    assert not any(is_valid_signature(signer, bytes([index]), signature) for index in range(100))
