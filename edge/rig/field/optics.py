"""A field rig's forward model, for the current placement and mask pattern."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from calibration.signals.patterns import Grid, Picture
from edge.rig.field.disturbance import Placement
from edge.rig.field.imaging import Imager, IrradianceSpectrum
from edge.rig.field.parameters import FieldRigParameters
from edge.rig.field.projection import PointSources, ScreenProjection
from edge.rig.field.psf import OnAxisPsf, compute_on_axis_psf
from edge.rig.field.rays import REFERENCE_PX_PER_SLOPE
from edge.rig.sim.propagation import MM_PER_PX
from edge.sim_config import SIM_MASK_SHAPE, SIM_SENSOR_SHAPE
from models_onnx.arrays import Bytes, Floats

# Weaker singular components of the row weights are dropped. Shot noise in a bin exceeds 5e-4 even
# at full scale.
_MIN_RELATIVE_SINGULAR_VALUE = 2e-4


class FieldOptics:
    """Rates are electrons per second in each bin's mean raw pixel, shaped (3, rows, columns)."""

    def __init__(self, parameters: FieldRigParameters, noise_rng: np.random.Generator) -> None:
        self._parameters = parameters
        self._placement = Placement()
        self.projection = ScreenProjection(parameters, self._placement)
        self._shift_px = np.zeros(2)
        shading = _compute_shading(parameters)

        # As on the reference rig, the amount of light is that of a half-lit central square seen
        # through a uniform random mask.
        self.set_mask(np.random.default_rng(0).integers(0, 256, SIM_MASK_SHAPE, dtype=np.uint8))
        monitor, settings = parameters.monitor, parameters.reference
        field_pixels = round(256 / REFERENCE_PX_PER_SLOPE * monitor.distance_mm / monitor.pixel_mm)
        self._screen = Grid(1, 1, 0, 0, monitor.height, monitor.width)
        self._gain = shading
        half_lit = (
            self._compute_rate_above_black(
                _make_white_picture(
                    self._screen.make_centered_grid(1, 1, field_pixels, field_pixels)
                )
            )
            / 2
        )
        weights = np.array([settings.red_blue_share, 1, settings.red_blue_share])[:, None, None]
        peak = parameters.light * settings.green_electrons_per_second * weights
        self._gain = shading * peak / half_lit.max(axis=(1, 2), keepdims=True)
        self.ambient_rate = (
            parameters.ambient_share * peak * shading * _generate_ambient_profile(parameters)
        )

        self._shift_px = noise_rng.normal(0, settings.shift_between_recordings_px, 2)
        self.set_mask(np.zeros(SIM_MASK_SHAPE, np.uint8))

    def set_mask(self, pattern: Bytes) -> None:
        self._pattern = pattern.copy()
        self._invalidate_cache("on_axis_psf", "_imager", "black_rate")

    def set_placement(self, placement: Placement) -> None:
        previous = self._placement
        if placement == previous:
            return
        self.projection = ScreenProjection(self._parameters, placement)
        self._placement = placement
        self._invalidate_cache("_imager", "black_rate")
        if (placement.gap_factor, placement.mask_turn_degrees) != (
            previous.gap_factor,
            previous.mask_turn_degrees,
        ):
            self._invalidate_cache("on_axis_psf")

    @cached_property
    def on_axis_psf(self) -> OnAxisPsf:
        # Fresnel scaling: a point source casts a magnified copy of the pattern that a plane wave
        # casts over a shorter gap.
        gap_mm = self.projection.gap_mm / (
            1 + self.projection.gap_mm / self._parameters.monitor.distance_mm
        )
        rotation_degrees = (
            self._parameters.reference.mask_turn_degrees + self._placement.mask_turn_degrees
        )
        return compute_on_axis_psf(self._parameters, self._pattern, gap_mm, rotation_degrees)

    @cached_property
    def black_rate(self) -> Floats:
        """The rate from a black screen."""
        black = self._parameters.reference.screen_black
        return (
            self._compute_rate_above_black(_make_white_picture(self._screen)) * black / (1 - black)
        )

    def compute_steady_rate(self, picture: Picture) -> Floats:
        """Return the rate from a settled `picture`, with the black level but no ambient light."""
        return np.asarray(self._compute_rate_above_black(picture) + self.black_rate)

    def integrate_pictures(
        self,
        pictures: Sequence[tuple[PointSources, Floats]],
        shifts: Sequence[tuple[Floats, Floats]],
    ) -> Floats:
        """Return the electrons from pictures with a different exposure time for each sensor row.

        `pictures` pairs point sources with seconds, shaped (sensor rows, source rows). `shifts`
        pairs a shift in px with the fraction of each sensor row's exposure that is spent there.
        """
        total = np.zeros(SIM_SENSOR_SHAPE)
        if not any(row_seconds.any() for _, row_seconds in pictures):
            return total
        # The matrix of seconds has low rank, so only its significant singular components (a
        # truncated SVD) are sent through the optics.
        seconds = np.hstack([row_seconds for _, row_seconds in pictures])
        eigenvalues, eigenvectors = np.linalg.eigh(seconds @ seconds.T)
        is_significant = eigenvalues > _MIN_RELATIVE_SINGULAR_VALUE**2 * eigenvalues[-1]
        strengths = np.sqrt(eigenvalues[is_significant] / eigenvalues[-1])
        eigenvectors = eigenvectors[:, is_significant]

        windows = np.array([sources.window for sources, _ in pictures])
        (top, _, left, _), (_, bottom, _, right) = windows.min(axis=0), windows.max(axis=0)
        intensity = np.zeros((strengths.size, bottom - top, right - left, 3), np.float32)
        for sources, row_seconds in pictures:
            first, last, start, end = np.subtract(sources.window, (top, top, left, left))
            weights = (eigenvectors.T @ row_seconds).astype(np.float32)
            intensity[:, first:last, start:end] += weights[:, :, None, None] * sources.intensity
        patch = self.projection.get_patch((top, bottom, left, right))
        scenes = patch.project_sources(np.moveaxis(intensity, 0, 2)).reshape(
            -1, 3, *patch.closed_transmission.shape
        )
        for scene, eigenvector, strength in zip(scenes, eigenvectors.T, strengths, strict=True):
            irradiance = self._imager.compute_irradiance(patch, scene, strength)
            for shift_px, time_fraction in shifts:
                total += (eigenvector * time_fraction)[:, None] * self._sample_bins(
                    irradiance, shift_px
                )
        return np.asarray(total * self._gain)

    @cached_property
    def _imager(self) -> Imager:
        return Imager(self._parameters.reference, self.projection, self.on_axis_psf)

    def _compute_rate_above_black(self, picture: Picture) -> Floats:
        sources = self.projection.sample_sources(picture)
        patch = self.projection.get_patch(sources.window)
        irradiance = self._imager.compute_irradiance(
            patch, patch.project_sources(sources.intensity)
        )
        return np.asarray(self._gain * self._sample_bins(irradiance, np.zeros(2)))

    def _sample_bins(self, irradiance: IrradianceSpectrum, shift_px: Floats) -> Floats:
        slide_px = np.multiply(
            self._placement.mask_slide_mm, self.projection.magnification / MM_PER_PX
        )
        return self._imager.sample_bins(irradiance, self._shift_px + slide_px + shift_px)

    def _invalidate_cache(self, *property_names: str) -> None:
        for name in property_names:
            vars(self).pop(name, None)


def _make_white_picture(grid: Grid) -> Picture:
    return Picture(grid, np.full((3, 1, 1), 255, np.uint8))


def _compute_bin_coordinates() -> Floats:
    """Return (down, right) of every bin, scaled so that the corners are 1 from the center."""
    half = (np.array(SIM_SENSOR_SHAPE[1:]) - 1) / 2
    return np.asarray(
        (np.moveaxis(np.indices(SIM_SENSOR_SHAPE[1:]), 0, -1) - half) / np.hypot(*half)
    )


def _compute_shading(parameters: FieldRigParameters) -> Floats:
    squared_radius = (
        (_compute_bin_coordinates() - np.array(parameters.shading_centers)[:, None, None]) ** 2
    ).sum(-1)
    return np.asarray(1 - (1 - np.array(parameters.corner_shading))[:, None, None] * squared_radius)


def _generate_ambient_profile(parameters: FieldRigParameters) -> Floats:
    """Return a smooth random profile of ambient light, with a mean of 1."""
    rng = np.random.default_rng([parameters.seed, 5])
    patches = np.sin(
        _compute_bin_coordinates() @ rng.normal(0, 2.5, (2, 4)) + rng.uniform(0, 2 * np.pi, 4)
    )
    pattern = patches.sum(axis=-1) - patches.sum(axis=-1).mean()
    return np.asarray(1 + parameters.ambient_unevenness * pattern / np.abs(pattern).max())
