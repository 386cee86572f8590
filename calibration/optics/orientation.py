"""Estimation of the scale, rotation and reflection from screen to sensor, without a PSF."""

import numpy as np
from scipy import fft, optimize

from calibration.errors import CalibrationError
from calibration.signals.patterns import Grid
from models_onnx.arrays import Floats

_FREQUENCY_COUNT = 160
_OVERSAMPLING = 4
_CANDIDATE_COUNT = 4
# On unrelated images, the best score stays within this many standard deviations of the median.
_MIN_PEAK_DEVIATIONS = 7.0
# The standard deviation of a normal distribution over its median absolute deviation.
_MAD_SCALE = 1.48
# The lowest frequencies mostly follow the overall brightness.
_SKIPPED_FREQUENCY_COUNT = 6
# The grid search's first and last scale, as image size over sensor size, and its scale count.
_SCALE_SEARCH = 0.15, 2.5, 110
_ANGLE_STEP_DEGREES = 1.5
# The size of the initial Nelder-Mead simplex, relative to the map's largest entry.
_SIMPLEX_SCALE = 0.04
_MAX_EVALUATIONS = 200
_SCORE_BATCH_COUNT = 32


def find_orientation(grid: Grid, intensity: Floats, images: Floats) -> Floats:
    """Return the 2x2 map M from screen pixels to sensor bins.

    `intensity` and `images` have shape (frames, colors, rows, columns). A convolution maps the
    screen frequency M.T @ k to the sensor frequency k, so the two are coherent across frames for
    any PSF. A grid search over scale, rotation and reflection maximizes the mean magnitude-squared
    coherence, and Nelder-Mead refines the best candidates. Raise `CalibrationError` if no peak is
    significant.
    """
    frame_count, _, rows, columns = images.shape
    taper = np.outer(np.hanning(rows), np.hanning(columns)).astype(np.float32) ** 0.5
    row_frequencies, column_frequencies = np.meshgrid(
        fft.fftfreq(rows), fft.rfftfreq(columns), indexing="ij"
    )
    frequency_indices = np.argsort(
        np.hypot(row_frequencies, column_frequencies).ravel(), kind="stable"
    )[_SKIPPED_FREQUENCY_COUNT : _SKIPPED_FREQUENCY_COUNT + 2 * _FREQUENCY_COUNT : 2]
    frequencies = np.stack(
        [row_frequencies.ravel()[frequency_indices], column_frequencies.ravel()[frequency_indices]]
    )
    padded_shape = (_OVERSAMPLING * grid.rows, _OVERSAMPLING * grid.columns)

    coherence = np.zeros((_FREQUENCY_COUNT, padded_shape[0] * padded_shape[1]))
    for color in range(images.shape[1]):
        sensor_spectra = fft.rfft2(images[:, color] * taper).reshape(frame_count, -1)[
            :, frequency_indices
        ]
        screen_spectra = fft.fft2(intensity[:, color], padded_shape).reshape(frame_count, -1)
        # Differences between frames remove constant terms and attenuate slow drift.
        sensor_spectra, screen_spectra = (
            np.diff(spectra, axis=0) for spectra in (sensor_spectra, screen_spectra)
        )
        sensor_spectra, screen_spectra = (
            spectra / (np.linalg.norm(spectra, axis=0) + 1e-20)
            for spectra in (sensor_spectra, screen_spectra)
        )
        coherence += np.abs(sensor_spectra.conj().T @ screen_spectra) ** 2
    coherence -= np.median(coherence, axis=1, keepdims=True)
    cell_size = np.array([grid.cell_height, grid.cell_width])

    def score_maps(maps: Floats) -> Floats:
        cycles_per_cell = np.swapaxes(maps * cell_size, -1, -2) @ frequencies
        row, column = (
            np.rint(cycles_per_cell[..., axis, :] * n).astype(np.intp) % n
            for axis, n in enumerate(padded_shape)
        )
        return np.asarray(
            coherence[np.arange(_FREQUENCY_COUNT), row * padded_shape[1] + column].mean(axis=-1)
        )

    span = max(grid.height, grid.width)
    scales = np.geomspace(*_SCALE_SEARCH) * max(rows, columns) / span
    angles = np.radians(np.arange(0, 360, _ANGLE_STEP_DEGREES))
    rotations = np.array([[np.cos(angles), np.sin(angles)], [-np.sin(angles), np.cos(angles)]]).T
    maps = (scales[:, None, None, None] * np.concatenate([rotations, rotations * (1, -1)])).reshape(
        -1, 2, 2
    )
    scores = np.concatenate(
        [score_maps(batch) for batch in np.array_split(maps, _SCORE_BATCH_COUNT)]
    )

    def refine_map(initial_map: Floats) -> optimize.OptimizeResult:
        simplex = (
            initial_map.ravel()
            + np.vstack([np.zeros(4), np.eye(4)]) * _SIMPLEX_SCALE * np.abs(initial_map).max()
        )
        return optimize.minimize(
            lambda entries: -score_maps(entries.reshape(2, 2)),
            initial_map.ravel(),
            method="Nelder-Mead",
            options={"initial_simplex": simplex, "maxfev": _MAX_EVALUATIONS},
        )

    best = min(
        (refine_map(maps[index]) for index in np.argsort(-scores)[:_CANDIDATE_COUNT]),
        key=lambda result: result.fun,
    )
    score_deviation = _MAD_SCALE * np.median(np.abs(scores - np.median(scores)))
    if not -best.fun - np.median(scores) > _MIN_PEAK_DEVIATIONS * score_deviation:
        raise CalibrationError(
            "the sensor's images do not follow the patterns shown",
            hint="check that the mask is in place and working, and that each capture belongs to "
            "its pattern",
        )
    return np.asarray(best.x.reshape(2, 2))
