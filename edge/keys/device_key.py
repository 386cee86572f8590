"""A recorder's key: its identities, its link settings, and the linear systems for playback."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from calibration.optics.system import LinearSystem, Whitener
from calibration.procedure.result import CalibrationResult
from calibration.signals.measurement import compute_dct
from calibration.signals.settings import LinkSettings
from edge.keys.key import Key, serialize_metadata, serialize_optical_model
from models_onnx.arrays import Floats

CONTENTS_VERSION = 2
_NUISANCE_ARRAY_NAMES = ("row_bands", "common_errors")
_CONVERSION_THREAD_COUNT = 2


class DeviceKey(Key):
    """The key of one calibration: the optical model, the recipient key and the signer."""

    marker_array_name = "signer"
    wrong_type_error = (
        "was fitted to existing captures and belongs to no recorder",
        "use it with `lmic-edge reconstruct`, or give the key that the recorder's calibration "
        "wrote",
    )

    @classmethod
    def from_calibration(
        cls, calibration: CalibrationResult, recipient: bytes, signer: bytes, **metadata: Any
    ) -> Self:
        """Build a key. `recipient` is the private decryption key, `signer` the public key."""
        system = calibration.system
        metadata |= {
            "version": CONTENTS_VERSION,
            "settings": asdict(calibration.settings),
            "margin_db": calibration.margin_db,
            "fit_db": calibration.fit_db,
            "analog_noise": calibration.analog_noise,
        }
        return cls(
            {
                **serialize_metadata(metadata),
                **serialize_optical_model(calibration.model),
                "recipient": np.frombuffer(recipient, np.uint8),
                "signer": np.frombuffer(signer, np.uint8),
                "unmix": system.unmix.astype(np.float32),
                "mean": system.whitener.mean.astype(np.float32),
                "noise": system.whitener.noise.astype(np.float32),
                **dict(zip(_NUISANCE_ARRAY_NAMES, system.whitener.nuisances, strict=True)),
                "eigenvalues": system.eigenvalues.astype(np.float32),
                "brightening": system.brightness_weights.astype(np.float32),
                # Half precision halves the key; its rounding is far below the sensor noise.
                "basis": system.basis.astype(np.float16),
                "response": system.response.astype(np.float16),
            }
        )

    @property
    def version(self) -> int:
        """The version of the contents, which a passphrase change preserves."""
        with self.translate_content_errors():
            return int(self.facts.get("version", 1))

    @property
    def recipient(self) -> bytes:
        with self.translate_content_errors():
            return self.arrays["recipient"].tobytes()

    @property
    def signer(self) -> bytes:
        return self.arrays["signer"].tobytes()

    @cached_property
    def settings(self) -> LinkSettings:
        with self.translate_content_errors():
            return LinkSettings.from_json(self.facts["settings"])

    @property
    def fit_db(self) -> float:
        with self.translate_content_errors():
            return float(self.facts["fit_db"])

    @cached_property
    def system(self) -> LinearSystem:
        """The linear system that demodulates exact-mode exposures."""
        arrays = self.arrays
        nuisances = tuple(arrays[name] for name in _NUISANCE_ARRAY_NAMES if name in arrays)
        with self.translate_content_errors():
            return LinearSystem(
                arrays["shading"].shape[-2:],
                arrays["unmix"],
                Whitener(arrays["mean"], arrays["noise"], len(arrays["basis"]) == 1, nuisances),
                _convert_to_float32(arrays["basis"]),
                arrays["eigenvalues"],
                _convert_to_float32(arrays["response"]),
                arrays["brightening"],
            )

    def get_analog_system(self, side: int) -> LinearSystem:
        """Return the system for `side` x `side` cells. It takes seconds to build, so is cached."""
        if side not in self._analog_systems:
            self._analog_systems[side] = self._build_analog_system(side)
        return self._analog_systems[side]

    @cached_property
    def _analog_systems(self) -> dict[int, LinearSystem]:
        return {}

    def _build_analog_system(self, side: int) -> LinearSystem:
        # These import SciPy, which exact playback does not need.
        from calibration.optics.model import make_subcell_forward_operator
        from calibration.optics.system_builder import build_gray_system

        grid = self.settings.make_analog_grid(side)
        capture, model = self.settings.analog, self.model
        exposure_seconds = capture.timing.exposure_seconds
        half_gray_image = (
            make_subcell_forward_operator(model, grid)(np.full((1, 1, grid.cells), 0.5))[0]
            + model.offset
        )
        with self.translate_content_errors():
            noise = np.array(self.facts["analog_noise"][str(side)], np.float32)
            unmix = self.arrays["unmix"]
        whitener = Whitener(
            compute_dct(half_gray_image * np.float32(exposure_seconds), capture.window), noise
        )
        # Validation ignores the row gains that exact mode projects out, so analog mode must too.
        if "row_bands" in self.arrays:
            whitener = whitener.add_row_gain_nuisance(half_gray_image)
        return build_gray_system(model, unmix, grid, whitener, exposure_seconds)


def _convert_to_float32(matrix: NDArray[Any]) -> Floats:
    """Convert on several threads, because NumPy takes 2 ns for each half-precision value."""
    converted = np.empty(matrix.shape, np.float32)
    targets, sources = (
        np.array_split(array.ravel(), _CONVERSION_THREAD_COUNT) for array in (converted, matrix)
    )
    with ThreadPoolExecutor(_CONVERSION_THREAD_COUNT) as executor:
        list(executor.map(np.copyto, targets, sources))
    return converted
