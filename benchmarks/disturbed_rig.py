"""A simulated rig to which disturbances are applied after its calibration."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, cast

import numpy as np

from benchmarks.rigs import Device, override_method
from calibration.signals.patterns import Grid, Picture
from edge.rig.field.disturbance import Disturbance as FieldDisturbance
from edge.rig.field.simulation import FieldSimulation
from edge.rig.protocols import Frame
from edge.rig.sim.rig import SimulatedScreen, create_simulated_rig
from models_onnx.arrays import Bytes, Floats

# A region is sampled this many times per cell along each axis, and averaged over each cell.
_SUPERSAMPLING_FACTOR = 8
SCREEN_GAMMA = 2.2

# Maps coordinates (y, x), each from 0 to 1, to a Boolean array that is true inside the region.
type Region = Callable[[Floats, Floats], Any]
# Returns the electrons that a white region of the picture adds to the current exposure.
type RenderGlare = Callable[[Region], Floats]


@dataclass(frozen=True)
class Disturbance:
    """Changes to each stage of a rig, which apply to the camera frames in `frame_indices`."""

    # Offsets to the reference rig's `SimSettings`, and their nearest equivalent for a field rig.
    setting_offsets: dict[str, float] = field(default_factory=dict)
    field_overrides: dict[str, Any] = field(default_factory=dict)
    transform_picture: Callable[[Picture], Picture] = lambda picture: picture
    transform_mask: Callable[[Bytes], Bytes] = lambda pattern: pattern
    transform_electrons: Callable[[Floats, RenderGlare], Floats] = lambda electrons, _: electrons
    transform_frame: Callable[[Frame], Frame] = lambda frame: frame
    frame_indices: range = range(2**31)


class DisturbedRig:
    """Opens the rig of `device` as `rig`, and applies `disturbances` to it."""

    def __init__(
        self, device: Device, disturbances: Sequence[Disturbance], noise_seed: int
    ) -> None:
        self._device = device
        self._disturbances = disturbances
        self._active_disturbances: list[Disturbance] = []
        self._frame_index = 0
        self._mask = device.state_directory.load_enrollment().mask
        self.rig, self._simulation = device.open_rig(noise_seed)
        screen = cast(SimulatedScreen, self.rig.screen)
        self._original_show = screen.show
        self._original_electrons = screen.integrate_electrons
        self._original_next_frame = self.rig.camera.next_frame
        self._original_electron_rate = self._simulation.compute_electron_rate
        override_method(self._original_show, self._show_disturbed_picture)
        override_method(self._original_electrons, self._compute_disturbed_electrons)
        override_method(self._original_next_frame, self._read_disturbed_frame)

    def _show_disturbed_picture(self, picture: Picture) -> float:
        # Every picture but the first is shown before the previous picture's frame has been read.
        frame_index = self._frame_index + (self._frame_index > 0)
        for disturbance in self._get_active_disturbances(frame_index):
            picture = disturbance.transform_picture(picture)
        return self._original_show(picture)

    def _compute_disturbed_electrons(self, row_starts: Floats, exposure_seconds: float) -> Floats:
        def render_glare(region: Region) -> Floats:
            grid = self._device.key.settings.grid
            patch = np.tile(compute_coverage(region, grid.rows, grid.columns), (3, 1, 1))
            lit_rate = self._original_electron_rate(render_picture(grid, patch))
            dark_rate = self._original_electron_rate(render_picture(grid, 0 * patch))
            return (lit_rate - dark_rate) * exposure_seconds

        electrons = self._original_electrons(row_starts, exposure_seconds)
        for disturbance in self._active_disturbances:
            electrons = disturbance.transform_electrons(electrons, render_glare)
        return electrons

    def _read_disturbed_frame(self, exposed_after: float) -> Frame:
        active_disturbances = self._get_active_disturbances(self._frame_index)
        if active_disturbances != self._active_disturbances:
            self._active_disturbances = active_disturbances
            self._rebuild_optics()
        self._frame_index += 1
        frame = self._original_next_frame(exposed_after)
        for disturbance in active_disturbances:
            frame = disturbance.transform_frame(frame)
        return frame

    def _get_active_disturbances(self, frame_index: int) -> list[Disturbance]:
        return [item for item in self._disturbances if frame_index in item.frame_indices]

    def _rebuild_optics(self) -> None:
        """Apply the active disturbances' settings and mask changes to the simulation."""
        pattern, settings = self._mask, self._device.settings
        field_overrides = asdict(FieldDisturbance())
        for disturbance in self._active_disturbances:
            pattern = disturbance.transform_mask(pattern)
            field_overrides |= disturbance.field_overrides
            new_values: dict[str, Any] = {
                name: getattr(settings, name) + offset
                for name, offset in disturbance.setting_offsets.items()
            }
            settings = replace(settings, **new_values)
        if isinstance(self._simulation, FieldSimulation):
            self._simulation.schedule_disturbance(at=0, **field_overrides)
            masks = (disturbance.transform_mask(self._mask) for disturbance in self._disturbances)
            if any(mask is not self._mask for mask in masks):
                self._simulation.optics.set_mask(pattern)
        elif settings == self._device.settings and pattern is self._mask:
            override_method(self._original_electron_rate, self._original_electron_rate)
        else:
            optics = create_simulated_rig(settings, self._device.seed, self._frame_index)[1]
            optics.set_mask(pattern)
            override_method(self._original_electron_rate, optics.compute_electron_rate)


def compute_coverage(region: Region, rows: int, columns: int) -> Floats:
    """Return the fraction of each cell of a `rows` x `columns` grid that lies in `region`."""
    sample_counts = (rows * _SUPERSAMPLING_FACTOR, columns * _SUPERSAMPLING_FACTOR)
    y, x = np.meshgrid(*((np.arange(n) + 0.5) / n for n in sample_counts), indexing="ij")
    samples = np.reshape(
        region(y, x), (rows, _SUPERSAMPLING_FACTOR, columns, _SUPERSAMPLING_FACTOR)
    )
    return np.asarray(samples.mean(axis=(1, 3)))


def render_picture(grid: Grid, intensity: Floats) -> Picture:
    levels = np.rint(255 * intensity.clip(0, 1) ** (1 / SCREEN_GAMMA))
    return Picture(grid, levels.astype(np.uint8))
