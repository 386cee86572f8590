"""Creation of a grant, which is a key file that opens only one bundle."""

from edge.keys.device_key import DeviceKey
from edge.keys.grant import Grant
from edge.keys.key_id import KeyId
from edge.keys.keyfile import encrypt_key_file
from edge.playback.decrypted_bundle import DecryptedBundle


def create_grant_file(bundle: DecryptedBundle, key: DeviceKey, passphrase: str) -> bytes:
    """Return the contents of a grant for `bundle`, encrypted under `passphrase`."""
    header = bundle.header
    grant = Grant(bundle.file_key, header.bundle_id, header.recipient_hash)
    return encrypt_key_file(
        grant.to_key_arrays(key), passphrase, str(KeyId.from_bundle_header(header))
    )
