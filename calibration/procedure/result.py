"""The result of calibrating a rig."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from calibration.optics.system import LinearSystem
from calibration.signals.settings import LinkSettings

if TYPE_CHECKING:
    from calibration.optics.model import OpticalModel


@dataclass(frozen=True)
class CalibrationResult:
    settings: LinkSettings
    margin_db: float
    # The signal-to-residual ratio of an exact-mode exposure during the link test.
    fit_db: float
    system: LinearSystem
    model: "OpticalModel"
    # The noise of each color channel, indexed by the side length of the analog layout.
    analog_noise: dict[int, list[float]]
