"""The key of a camera that was fitted to existing captures."""

from datetime import UTC, datetime
from functools import cached_property
from typing import Any, Self

import numpy as np

from calibration.captures.camera import FittedCamera
from calibration.captures.prior import FramePrior
from calibration.captures.sensor import SensorCurve
from edge.keys.key import Key, serialize_metadata, serialize_optical_model


class CaptureKey(Key):
    """Stores a `FittedCamera`. The array names are part of the key format."""

    marker_array_name = "sensor_curves"
    wrong_type_error = (
        "belongs to a recorder, and was not fitted to captures",
        "fit one with `lmic-edge calibrate-psf --from-captures`, or use this one with "
        "`lmic-edge play`",
    )

    @classmethod
    def from_camera(cls, camera: FittedCamera, **metadata: Any) -> Self:
        metadata |= {
            "created": datetime.now(UTC).isoformat(timespec="seconds"),
            "gamma": camera.gamma,
        }
        sensor = camera.sensor
        return cls(
            {
                **serialize_metadata(metadata),
                **serialize_optical_model(camera.model),
                "sensor_curves": np.stack([sensor.knots, sensor.intensity, sensor.noise]),
                "live": sensor.usable_bins,
                "drifts": camera.drift_basis,
                "prior_mean": camera.prior.mean,
                "prior_spread": camera.prior.covariance_factor,
                "sizes": np.array([camera.captured_shape, camera.cell_pixels], np.int64),
            }
        )

    @cached_property
    def camera(self) -> FittedCamera:
        arrays = self.arrays
        with self.translate_content_errors():
            knots, intensity, noise = arrays["sensor_curves"]
            captured_shape, cell_pixels = map(tuple, arrays["sizes"].tolist())
            return FittedCamera(
                self.model,
                float(self.facts["gamma"]),
                SensorCurve(knots, intensity, noise, arrays["live"]),
                arrays["drifts"],
                FramePrior(arrays["prior_mean"], arrays["prior_spread"]),
                captured_shape,
                cell_pixels,
            )
