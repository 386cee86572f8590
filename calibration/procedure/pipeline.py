"""The calibration sequence, from exposures to the optical model and the link settings."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from calibration.optics.fit import TrainingPairs, fit_joint_model, fit_model
from calibration.optics.model import make_subcell_forward_operator
from calibration.optics.orientation import find_orientation
from calibration.optics.sketch import Sketch
from calibration.optics.system import Whitener, unmix_colors
from calibration.procedure.baseline import Baseline, MeasuredPatterns
from calibration.procedure.characterization import (
    RigCharacteristics,
    characterize_rig,
    compute_crosstalk,
)
from calibration.procedure.link_tester import LinkTester
from calibration.procedure.nuisances import normalize_noise
from calibration.procedure.planning import MAX_CELL_COUNT
from calibration.procedure.result import CalibrationResult
from calibration.procedure.search import LinkSearch
from calibration.signals.exposure import ExposeFunction, Timing, capture_images
from calibration.signals.measurement import MAX_GRAY_CELL_BINS, compute_dct
from calibration.signals.patterns import Grid, make_binary_picture, make_gray_picture
from calibration.signals.settings import ANALOG_SIDES, LinkSettings
from models_onnx.arrays import Floats

STAGES = (
    "surveying the screen",
    "finding its orientation",
    "measuring the PSF",
    "measuring how the colors overlap",
    "testing the link",
    "testing analog layouts",
)
_PROBE_COUNT = 28
_JOINT_PROBE_COUNT = 80
_PROBE_CELL_BINS = 2.0
# A joint model is fitted if the error ratio or the color crosstalk exceeds its limit.
_MAX_SEPARATE_ERROR_RATIO = 1.5
_MAX_SEPARATE_CROSSTALK = 2.3
_ANALOG_EXPOSURE_COUNT = 6
# The standard deviation of the cell intensities in analog test patterns.
_ANALOG_INTENSITY_STD = 0.17
# The fraction of the sensor's field of view that is used.
_FIELD_OF_VIEW_FRACTION = 0.85
# Analog mode's resolved cell size and quantizer step, relative to those of exact mode.
_ANALOG_RESOLUTION_RATIO = 0.82
_ANALOG_STEP_DIVISOR = 4


def calibrate_rig(
    expose: ExposeFunction,
    screen_size: tuple[int, int],
    overhead_seconds: float,
    rng: np.random.Generator,
    on_stage: Callable[[str], object] = lambda _: None,
    max_cells: int = MAX_CELL_COUNT,
    on_model_error: Callable[[float], object] = lambda _: None,
) -> tuple[CalibrationResult, Baseline]:
    """Calibrate a rig, and return the contents of the key and the recorder's baseline.

    `overhead_seconds` is the time per exposure besides exposing and settling. `on_stage` receives
    each entry of `STAGES` as it starts. `on_model_error` receives the model's residual, as a
    fraction of picture power, before the link test.
    """
    on_stage(STAGES[0])
    characteristics = characterize_rig(expose, screen_size)
    conservative_timing = Timing(
        round(characteristics.max_exposure_seconds, 4), characteristics.settle_seconds
    )

    def capture_probes(grid: Grid, probe_count: int) -> TrainingPairs:
        bits = rng.integers(0, 2, (probe_count, 3, grid.cells))
        images = capture_images(
            expose, [make_binary_picture(grid, frame) for frame in bits], conservative_timing
        )
        return TrainingPairs(
            grid,
            bits.astype(np.float32),
            images / np.float32(conservative_timing.exposure_seconds),
            np.ones(1),
        )

    on_stage(STAGES[1])
    coarse_pairs = capture_probes(characteristics.field.divide_area(24, 32), 20)
    levels = coarse_pairs.levels.reshape(-1, 3, coarse_pairs.grid.rows, coarse_pairs.grid.columns)
    bins_per_pixel = find_orientation(
        coarse_pairs.grid, levels, unmix_colors(characteristics.unmix, coarse_pairs.images)
    )

    on_stage(STAGES[2])
    pairs = capture_probes(
        _choose_probe_grid(characteristics, bins_per_pixel, coarse_pairs.images.shape[2:]),
        _PROBE_COUNT,
    )
    model = fit_model(
        replace(pairs, images=unmix_colors(characteristics.unmix, pairs.images)), bins_per_pixel
    )[0]
    variance_rate = _estimate_sensor_variance(pairs.images) * conservative_timing.exposure_seconds
    search = LinkSearch(
        LinkTester(expose, model, characteristics.unmix, variance_rate, rng),
        conservative_timing,
        overhead_seconds,
        max_cells,
    )
    if (
        search.error_ratio > _MAX_SEPARATE_ERROR_RATIO
        or compute_crosstalk(characteristics.mixing) > _MAX_SEPARATE_CROSSTALK
    ):
        on_stage(STAGES[3])
        extra_pairs = capture_probes(pairs.grid, _JOINT_PROBE_COUNT - _PROBE_COUNT)
        pairs = replace(
            pairs,
            levels=np.vstack([pairs.levels, extra_pairs.levels]),
            images=np.vstack([pairs.images, extra_pairs.images]),
        )
        model = fit_joint_model(pairs, model, np.linalg.inv(characteristics.unmix))
        tester = replace(search.tester, model=model, unmix=np.eye(3, dtype=np.float32))
        search = LinkSearch(tester, conservative_timing, overhead_seconds, max_cells)

    on_stage(STAGES[4])
    on_model_error(search.tester.measure_model_error(conservative_timing))
    link, tester = search.find_best_link(), search.tester

    on_stage(STAGES[5])
    # Longer exposures resolve finer detail than the exact grid needs.
    resolved_bins = np.minimum(
        _ANALOG_RESOLUTION_RATIO * model.geometry.get_cell_bins(link.grid), MAX_GRAY_CELL_BINS
    )
    analog = tester.make_acquisition(resolved_bins, conservative_timing)
    # Analog mode has no noise margin to spend, so it uses a finer quantizer.
    analog = replace(analog, steps=tuple(step / _ANALOG_STEP_DIVISOR for step in analog.steps))
    screen_response = tuple(characteristics.screen_response.round(7).tolist())
    settings = LinkSettings(link.grid, link.acquisition, analog, screen_response, link.check_count)
    analog_exposures, noise = {}, {}
    for side in ANALOG_SIDES:
        analog_exposures[side], noise[side] = _measure_analog_layout(tester, settings, side)
    sketch = Sketch.from_system(link.system, link.grid, rng)
    return (
        CalibrationResult(settings, link.margin_db, link.fit_snr_db, link.system, model, noise),
        Baseline.from_measurements(
            sketch, settings, link.exposures, analog_exposures, link.brightness
        ),
    )


def _choose_probe_grid(
    characteristics: RigCharacteristics, bins_per_pixel: Floats, sensor_shape: tuple[int, ...]
) -> Grid:
    """Return a grid of small cells over the part of the usable field that the sensor spans."""
    scales = np.hypot(*bins_per_pixel)
    spans = _FIELD_OF_VIEW_FRACTION * np.hypot(*(np.linalg.inv(bins_per_pixel) * sensor_shape).T)
    field, axis_layouts = characteristics.field, []
    for start, extent, center, span, scale in zip(
        (field.top, field.left),
        (field.height, field.width),
        characteristics.center,
        spans,
        scales,
        strict=True,
    ):
        cell_size = max(1, round(_PROBE_CELL_BINS / scale))
        cell_count = int(min(extent, span) / cell_size)
        offset = np.clip(
            center - cell_count * cell_size / 2, start, start + extent - cell_count * cell_size
        )
        axis_layouts.append((cell_count, int(offset), cell_size))
    (rows, top, height), (columns, left, width) = axis_layouts
    return Grid(rows, columns, top, left, height, width)


def _estimate_sensor_variance(images: Floats) -> Floats:
    """Return each color's variance at the highest frequencies, where blur leaves only noise."""
    highest_frequencies = compute_dct(np.diff(images, axis=0), images.shape[2:])[..., -16:, -16:]
    return np.asarray(np.square(highest_frequencies).mean(axis=(0, 2, 3)) / 2)


def _measure_analog_layout(
    tester: LinkTester, settings: LinkSettings, side: int
) -> tuple[MeasuredPatterns, list[float]]:
    """Expose gray pictures of `side` x `side` cells.

    Return them with their measurements, and each color's RMS noise plus model error.
    """
    grid, acquisition, model = settings.make_analog_grid(side), settings.analog, tester.model
    intensity = tester.rng.normal(
        0.5, _ANALOG_INTENSITY_STD, (_ANALOG_EXPOSURE_COUNT, 1, grid.cells)
    ).clip(0, 1)
    pictures = [make_gray_picture(grid, frame, settings.screen_response) for frame in intensity]
    measurements = acquisition.dequantize(
        acquisition.quantize(capture_images(tester.expose, pictures, acquisition.timing))
    )
    predicted = (
        make_subcell_forward_operator(model, grid)(intensity) + model.offset
    ) * acquisition.timing.exposure_seconds
    expected = compute_dct(predicted, acquisition.window)
    residuals = unmix_colors(tester.unmix, measurements) - expected
    whitener = Whitener(expected.mean(axis=0), np.ones(3)).add_row_gain_nuisance(
        predicted.mean(axis=0)
    )
    return (pictures, measurements), normalize_noise(whitener, residuals).noise.tolist()
