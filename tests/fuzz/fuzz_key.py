"""Fuzz the key and .npz readers: python -m tests.fuzz.fuzz_key -max_total_time=600

An input edits one layer of a real key. The layers around it are rebuilt, with valid checksums and
a valid tag, so that the edit reaches that layer's parser.
"""

import sys
import tempfile
import zipfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["calibration", "edge", "models_onnx"]):
    from edge.keys import keyfile
    from models_onnx.errors import LmicError
    from tests.fuzz.mutation import mutate_bytes
    from tests.support import containers

# Edited headers may ask for any cost up to the limit, which must not slow the search.
keyfile.MAX_KDF_PARAMETERS = keyfile.KdfParameters(memory_kib=64, passes=2, lanes=1)
TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory()
KEY_PATH = Path(TEMPORARY_DIRECTORY.name) / "key.npz"
MEMBERS = {
    "a.npy": containers.build_npy("<f4", (2, 3), bytes(24)),
    "b.npy": containers.build_npy("<U2", (), b"a\0\0\0" * 2),
}
STORED_ARCHIVE = containers.build_zip(MEMBERS)
DEFLATED_ARCHIVE = containers.build_zip(MEMBERS, zipfile.ZIP_DEFLATED)
VALID_KEY_BY_VERSION = {
    version: containers.build_key_file(STORED_ARCHIVE, containers.build_key_header(version=version))
    for version in (1, 2)
}


def apply_repairable_damage(provider, data):
    if provider.ConsumeBool():
        offset = provider.ConsumeIntInRange(0, len(data) - 1)
        return containers.overwrite_bytes(
            data, offset, ((provider.ConsumeBytes(4096) or b"\0") * 4096)[:4096]
        )
    for _ in range(provider.ConsumeIntInRange(0, 100)):
        data = containers.flip_bit(
            data, *divmod(provider.ConsumeIntInRange(0, 8 * len(data) - 1), 8)
        )
    return data


@atheris.instrument_func
def test_one_input(script):
    provider = atheris.FuzzedDataProvider(script)
    layer = provider.PickValueInList(["healable", "envelope", "header", "archive", "array"])
    version = 2 if layer == "healable" else provider.ConsumeIntInRange(1, 2)
    valid_key = VALID_KEY_BY_VERSION[version]
    if layer == "healable":
        data = apply_repairable_damage(provider, valid_key)
    elif layer == "envelope":
        data = mutate_bytes(provider, valid_key)
    elif layer == "header":
        data = containers.build_key_file(
            STORED_ARCHIVE, mutate_bytes(provider, containers.build_key_header(version=version))
        )
    elif layer == "archive":
        data = containers.build_key_file(
            mutate_bytes(provider, provider.PickValueInList([STORED_ARCHIVE, DEFLATED_ARCHIVE]))
        )
    else:
        data = containers.build_key_file(
            containers.build_zip(
                {name: mutate_bytes(provider, npy) for name, npy in MEMBERS.items()}
            )
        )
    KEY_PATH.write_bytes(data)
    try:
        keyfile.read_plaintext_fingerprint(KEY_PATH)
        arrays, was_repaired = keyfile.decrypt_key_file(KEY_PATH, containers.PASSPHRASE)
    except LmicError as error:
        assert data != valid_key and layer != "healable" and str(error).isprintable()
    else:
        if layer in ("healable", "envelope"):
            assert was_repaired == (data != valid_key) and arrays["b"] == "aa"
        assert all(len(array.ravel().tolist()) == array.size for array in arrays.values())


if __name__ == "__main__":
    atheris.instrument_func(zipfile.ZipFile._RealGetContents)
    atheris.instrument_func(zipfile.ZipFile.open)
    atheris.Setup([sys.argv[0], "-timeout=10", "-len_control=0", *sys.argv[1:]], test_one_input)
    atheris.Fuzz()
