"""The decrypted contents common to all keys: metadata and an optical model."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from calibration.signals.patterns import Grid
from edge.errors import DamagedError, WrongKeyError
from edge.keys.keyfile import decrypt_key_file, encrypt_key_file
from edge.storage.files import write_atomically
from models_onnx.npz import Arrays

if TYPE_CHECKING:
    from calibration.optics.model import OpticalModel


def serialize_optical_model(model: "OpticalModel") -> Arrays:
    geometry = model.geometry
    return {
        "field": np.array([*asdict(geometry.field).values(), *geometry.scene_shape], np.int64),
        "maps": geometry.maps.astype(np.float64),
        "psf": model.psf.astype(np.float32),
        "shading": model.shading.astype(np.float32),
        "offset": model.offset.astype(np.float32),
    }


def serialize_metadata(metadata: Mapping[str, Any]) -> Arrays:
    return {"facts": np.frombuffer(json.dumps(metadata).encode(), np.uint8)}


class Key:
    """A decrypted key of any type. `healed` is True if the file was repaired while reading."""

    # Each subclass names an array that identifies it, and the message and hint for other types.
    marker_array_name = "facts"
    wrong_type_error = ("", "")

    def __init__(self, arrays: Arrays, name: str = "the key", healed: bool = False) -> None:
        self.arrays, self.name, self.healed = arrays, name, healed
        with self.translate_content_errors():
            self.facts: dict[str, Any] = dict(json.loads(arrays["facts"].tobytes()))

    @classmethod
    def from_file(cls, path: Path, passphrase: str) -> Self:
        arrays, was_repaired = decrypt_key_file(path, passphrase)
        return cls.from_key(Key(arrays, str(path), was_repaired))

    @classmethod
    def is_type_of(cls, key: "Key") -> bool:
        return cls.marker_array_name in key.arrays

    @classmethod
    def from_key(cls, key: "Key") -> Self:
        """Return `key` as this type. Raise `WrongKeyError` if it is of another type."""
        if isinstance(key, cls):
            return key
        if not cls.is_type_of(key):
            raise WrongKeyError(
                f"{key.name} {cls.wrong_type_error[0]}", hint=cls.wrong_type_error[1]
            )
        return cls(key.arrays, key.name, key.healed)

    def write_file(self, path: Path, passphrase: str, fingerprint: str = "") -> None:
        with write_atomically(path) as file:
            file.write(encrypt_key_file(self.arrays, passphrase, fingerprint))

    @cached_property
    def model(self) -> "OpticalModel":
        # These import SciPy, which exact playback does not need.
        from calibration.optics.geometry import Geometry
        from calibration.optics.model import OpticalModel

        arrays = self.arrays
        with self.translate_content_errors():
            *field, rows, columns = arrays["field"].tolist()
            geometry = Geometry(Grid(*field), (rows, columns), arrays["maps"])
            return OpticalModel(geometry, arrays["psf"], arrays["shading"], arrays["offset"])

    @contextmanager
    def translate_content_errors(self) -> Iterator[None]:
        try:
            yield
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise DamagedError(
                f"{self.name} opens, but does not hold a calibration",
                hint="use a key that `lmic-edge calibrate-psf` wrote",
            ) from error
