"""Link testing: expose random patterns and compare their measurements with the model."""

from dataclasses import dataclass, replace

import numpy as np

from calibration.optics.model import OpticalModel, make_subcell_forward_operator
from calibration.optics.system import LinearSystem, Whitener, unmix_colors
from calibration.optics.system_builder import build_color_system
from calibration.procedure import nuisances
from calibration.procedure.baseline import MeasuredPatterns
from calibration.procedure.coding import TARGET_MARGIN_DB, choose_code
from calibration.signals.exposure import ExposeFunction, Timing, capture_images
from calibration.signals.measurement import compute_dct, compute_dct_window
from calibration.signals.patterns import Grid, Picture, make_binary_picture
from calibration.signals.settings import AcquisitionSettings, count_ldpc_payload_bytes
from models_onnx.admm.runtime import solve_admm
from models_onnx.arrays import Floats, Ints

# The quantizer step in noise deviations. It costs 1.5 dB of margin and keeps bundles small.
_STEP_DEVIATIONS = 2.2
# The signal-to-noise ratio at which a frequency has half its full weight.
_HALF_WEIGHT_SNR = 30
_TRAINING_EXPOSURE_COUNT = 64
_TEST_EXPOSURE_COUNT = 40


@dataclass(frozen=True)
class ExposureBatch:
    """Exposures of random binary pictures. `bits` has shape (frames, colors, cells)."""

    bits: Ints
    pictures: list[Picture]
    # These two fields are in the sensor's colors.
    measurements: Floats
    brightness: Floats
    # These two fields are in the model's colors. A residual is measured minus predicted.
    residuals: Floats
    mean_image: Floats


@dataclass(frozen=True)
class TestedLink:
    """A link that passed its test, with its code and its measured margin."""

    grid: Grid
    acquisition: AcquisitionSettings
    system: LinearSystem
    check_count: int
    margin_db: float
    fit_snr_db: float
    # The mean image level per sensor color, in full scales per second.
    brightness: Floats
    exposures: MeasuredPatterns

    @property
    def code_rate(self) -> float:
        return 1 - self.check_count / (3 * self.grid.cells)

    @property
    def payload_bits(self) -> int:
        return 8 * count_ldpc_payload_bytes(self.grid, self.check_count)

    def get_bits_per_second(self, overhead_seconds: float) -> float:
        cycle_seconds = self.acquisition.timing.get_cycle_seconds(overhead_seconds)
        return (3 * self.grid.cells - self.check_count) / cycle_seconds


@dataclass(frozen=True)
class LinkTester:
    """Exposes test patterns on a rig for which an optical model has been fitted."""

    expose: ExposeFunction
    model: OpticalModel
    # The matrix from the sensor's colors to the model's.
    unmix: Floats
    # The variance per second of exposure: shot noise grows in proportion to exposure time.
    variance_rate: Floats
    rng: np.random.Generator

    @property
    def noise_power(self) -> Floats:
        """The variance per model color, coefficient and second, including quantization."""
        return np.asarray(self.unmix**2 @ self.variance_rate * (1 + _STEP_DEVIATIONS**2 / 12))

    def make_acquisition(self, cell_bins: Floats, timing: Timing) -> AcquisitionSettings:
        steps = _STEP_DEVIATIONS * np.sqrt(self.variance_rate * timing.exposure_seconds)
        return AcquisitionSettings(
            timing, compute_dct_window(cell_bins, self.model.sensor_shape), tuple(steps.tolist())
        )

    def capture_batch(
        self, grid: Grid, acquisition: AcquisitionSettings, exposure_count: int
    ) -> ExposureBatch:
        exposure_seconds = acquisition.timing.exposure_seconds
        bits = self.rng.integers(0, 2, (exposure_count + 1, 3, grid.cells))
        pictures = [make_binary_picture(grid, frame) for frame in bits]
        # Drop the first frame, which has more time to settle than any frame in a recording.
        bits, images = bits[1:], capture_images(self.expose, pictures, acquisition.timing)[1:]
        measurements = acquisition.dequantize(acquisition.quantize(images))
        mean = images.mean(axis=0)
        predicted = compute_dct(
            make_subcell_forward_operator(self.model, grid)((bits - 0.5) * exposure_seconds),
            acquisition.window,
        )
        residuals = unmix_colors(self.unmix, measurements) - predicted
        mean_image = unmix_colors(self.unmix, mean[None])
        return ExposureBatch(
            bits,
            pictures[1:],
            measurements,
            mean.mean(axis=(1, 2)) / exposure_seconds,
            residuals,
            mean_image[0],
        )

    def measure_error_ratios(
        self, grid: Grid, acquisition: AcquisitionSettings, exposure_count: int
    ) -> Floats:
        """Return each exposure's error power, as a multiple of the sensor's noise power."""
        batch = self.capture_batch(grid, acquisition, exposure_count)
        whitener = self._make_whitener(batch)
        noise = self.noise_power[:, None] * acquisition.timing.exposure_seconds
        errors = (
            np.square(whitener.whiten(batch.residuals))
            / noise
            * exposure_count
            / (exposure_count - 1)
        )
        # Weight each frequency by how much of the picture it carries.
        signal = np.square(
            whitener.whiten(unmix_colors(self.unmix, batch.measurements) - batch.residuals)
        ).mean(axis=0)
        weights = signal / (signal + _HALF_WEIGHT_SNR * noise)
        return np.asarray((errors * weights).sum(axis=(1, 2)) / weights.sum())

    def measure_model_error(self, timing: Timing) -> float:
        """Return the model's residual on coarse pictures, as a fraction of their power."""
        grid = self.model.geometry.field.divide_area(16, 16)
        batch = self.capture_batch(
            grid, self.make_acquisition(self.model.geometry.get_cell_bins(grid), timing), 3
        )
        whiten = self._make_whitener(batch).whiten
        measurements = unmix_colors(self.unmix, batch.measurements)
        return float(
            whiten(batch.residuals).var(axis=0).sum() / whiten(measurements).var(axis=0).sum()
        )

    def evaluate_link(self, grid: Grid, acquisition: AcquisitionSettings) -> TestedLink | None:
        """Fit a whitener and choose a code. Return None if no code leaves the target margin."""
        training_batch = self.capture_batch(grid, acquisition, _TRAINING_EXPOSURE_COUNT)
        whitener = nuisances.normalize_noise(
            self._make_whitener(training_batch), training_batch.residuals
        )
        whitener = nuisances.add_learned_nuisances(whitener, training_batch.residuals)
        test_batch = self.capture_batch(grid, acquisition, _TEST_EXPOSURE_COUNT)
        # ADMM is tuned for the noise at the limit of the margin, and also handles less.
        scale = whitener.whiten(test_batch.residuals).std() * np.float32(
            10 ** (TARGET_MARGIN_DB / 20)
        )
        whitener = replace(whitener, noise=whitener.noise * scale)
        exposure_seconds = acquisition.timing.exposure_seconds
        system = build_color_system(self.model, self.unmix, grid, whitener, exposure_seconds)
        prepared = system.prepare_measurements(test_batch.measurements, np.zeros(2))
        if (code := choose_code(system, prepared, test_batch.bits)) is None:
            return None
        fit_snr_db = float(np.median(solve_admm(system, prepared)[1]))
        exposures = (
            training_batch.pictures + test_batch.pictures,
            np.vstack([training_batch.measurements, test_batch.measurements]),
        )
        return TestedLink(
            grid, acquisition, system, *code, fit_snr_db, test_batch.brightness, exposures
        )

    def _make_whitener(self, batch: ExposureBatch) -> Whitener:
        base_whitener = Whitener(
            batch.residuals.mean(axis=0), np.ones(3, np.float32), self.model.is_joint
        )
        return base_whitener.add_row_gain_nuisance(batch.mean_image)
