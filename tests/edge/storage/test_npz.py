import io
import random
import zipfile

import numpy as np
import pytest

from edge.errors import DamagedError
from edge.storage.npz import read_npz
from models_onnx.errors import LmicError
from tests.support.containers import (
    build_npy,
    build_zip,
    flip_bit,
    overwrite_bytes,
    run_with_resource_limits,
)

ARRAYS = {
    "columns": np.asfortranarray(np.arange(12.0).reshape(3, 4)),
    "big-endian": np.arange(3, dtype=">u2"),
    "scalar": np.array(1j),
    "empty": np.zeros((0, 5), np.float16),
    "flags": np.array([True, False]),
    "text": np.array(["été", ""]),
    "bytes": np.array(b"abc"),
}


def serialize_arrays(save, arrays):
    buffer = io.BytesIO()
    save(buffer, **arrays)
    return buffer.getvalue()


def describe_arrays(arrays):
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in arrays.items()}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_reads_numpy_archives(tmp_path, save):
    arrays = ARRAYS | {"long": np.random.default_rng(0).random(200_001)}
    (tmp_path / "a.npz").write_bytes(serialize_arrays(save, arrays))
    loaded = read_npz(tmp_path / "a.npz", 1 << 21)
    assert describe_arrays(loaded) == describe_arrays(arrays)
    assert all(array.flags.writeable and array.flags.aligned for array in loaded.values())


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_random_edits_never_give_wrong_values(tmp_path, save):
    rng, valid_archive, path = random.Random(0), serialize_arrays(save, ARRAYS), tmp_path / "a.npz"
    rejected_count = 0
    for _ in range(1000):
        offset = rng.randrange(len(valid_archive))
        edits = (
            flip_bit(valid_archive, offset, rng.randrange(8)),
            valid_archive[:offset],
            overwrite_bytes(valid_archive, offset, b"\xff" * 4),
        )
        path.write_bytes(rng.choice(edits))
        try:
            assert (
                describe_arrays(read_npz(path, 1 << 20)).items() <= describe_arrays(ARRAYS).items()
            )
        except LmicError:
            rejected_count += 1
    assert rejected_count > 500


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"a.npy": build_npy("|O", (1,), bytes(8))}, "not a plain array"),
        ({"a.npy": build_npy([("x", "<f4")], (1,), bytes(4))}, "not a plain array"),
        ({"a.npy": build_npy("|u1", (-1,))}, "not a plain array"),
        ({"a.npy": build_npy("|u1", (1,), bytes(2))}, "does not match its size"),
        ({"a.npy": build_npy("<U1", (), b"\xff" * 4)}, "not valid text"),
        ({"a.npy": build_npy("|u1", (0,)), "a": build_npy("|u1", (0,))}, "twice"),
        ({"\x1b[2J": b"text"}, "not an array"),
    ],
)
def test_invalid_member_is_reported(members, cause):
    with pytest.raises(DamagedError, match=cause) as error_info:
        read_npz(io.BytesIO(build_zip(members)), 1 << 20)
    assert str(error_info.value).isprintable()


def test_limits_hold_under_a_memory_cap(tmp_path):
    def set_declared_size(size, data):
        return overwrite_bytes(data, data.rindex(b"PK\1\2") + 24, size.to_bytes(4, "little"))

    empty, huge = build_npy("|u1", (0,)), build_npy("|u1", (1 << 30,))
    bomb = build_zip({"a.npy": empty + bytes(1 << 24)}, zipfile.ZIP_DEFLATED)
    cases = [
        (build_zip({"a.npy": build_npy("<f8", (1 << 24, 1 << 23))}), "does not match its size"),
        (build_zip({"a.npy": build_npy("|u1", (0, 1 << 31))}), "shape of 'a' is over the limit"),
        (build_zip({"a.npy": build_npy("|u1", (0,) * 9)}), "shape of 'a' is over the limit"),
        (build_zip({"a.npy": b"\x93NUMPY\2\0\xff\xff\xff\xff"}), "header of 'a' is over the limit"),
        (build_zip({f"{i}.npy": empty for i in range(257)}), "257 arrays, over the limit"),
        (build_zip({f"{i:060000}": empty for i in range(20)}), "directory is over the limit"),
        (build_zip({"a.npy": empty}, zipfile.ZIP_BZIP2), "not deflate"),
        (set_declared_size((1 << 31) + 1, bomb), "over the limit of 2,147,483,648"),
        (set_declared_size(len(empty), bomb), "Bad CRC"),
        (
            set_declared_size(len(huge) + (1 << 30), build_zip({"a.npy": huge})),
            "does not fit in memory",
        ),
    ]
    paths = [tmp_path / f"{index}.npz" for index in range(len(cases))]
    for path, (data, _) in zip(paths, cases, strict=True):
        path.write_bytes(data)
    code = (
        "from edge.storage.npz import LmicError, read_npz\n"
        "for path in sys.argv[1:]:\n"
        "    try: read_npz(path, 1 << 31)\n"
        "    except LmicError as error: print(error)"
    )
    for message, (_, cause) in zip(
        run_with_resource_limits(code, *paths).splitlines(), cases, strict=True
    ):
        assert cause in message
