"""Pairs of shown and captured frames from the simulated rig, as another camera would save them."""

from functools import cache

import av
import numpy as np

from calibration.signals.patterns import Grid, Picture
from edge.evaluation.image_metrics import compute_psnr
from edge.rig.sim.optics import SimulatedOptics
from edge.sim_config import SIM_MASK_SHAPE, SimSettings

CELLS_PER_SIDE, FITTED_COUNT, HELD_OUT_COUNT = 20, 36, 4


@cache
def simulate_pairs(mask_seed=0, pair_count=FITTED_COUNT + HELD_OUT_COUNT, **settings):
    """Return 8-bit gray `shown` frames and color `captured` frames, clipped where bright.

    Like a codec's latents, the frames are nearly low-rank. The last frame is white noise instead.
    """
    rng = np.random.default_rng(0)
    values = (
        rng.normal(size=(pair_count, 18)) @ rng.normal(size=(18, CELLS_PER_SIDE**2)) / np.sqrt(18)
    )
    values += 0.1 * rng.normal(size=values.shape)
    values[-1] = rng.normal(size=CELLS_PER_SIDE**2)
    shown = (rng.normal(128, 10, (pair_count, 1)) + 40 * values).clip(0, 255).astype(np.uint8)
    shown = shown.reshape(pair_count, CELLS_PER_SIDE, CELLS_PER_SIDE)

    optics = SimulatedOptics(SimSettings(**settings), rng, rng)
    optics.set_mask(
        np.random.default_rng(mask_seed).integers(0, 256, SIM_MASK_SHAPE, dtype=np.uint8)
    )
    grid = Grid(1, 1, 0, 0, 1200, 1920).make_centered_grid(CELLS_PER_SIDE, CELLS_PER_SIDE, 40, 40)
    intensity = np.stack(
        [optics.compute_electron_rate(Picture(grid, np.stack([frame] * 3))) for frame in shown]
    )
    intensity *= rng.normal(1, 0.004, (pair_count, 1, 1, 1)) / np.quantile(intensity, 0.95)
    intensity += 0.002 * np.sqrt(intensity) * rng.normal(size=intensity.shape)
    return shown, np.moveaxis(intensity * 255, 1, -1).round().clip(0, 255).astype(np.uint8)


def compute_mean_psnr(frames, shown):
    return np.mean(
        [compute_psnr(frame, reference) for frame, reference in zip(frames, shown, strict=True)]
    )


def write_video(path, frames):
    """Write gray FFV1 in Matroska at one frame per second, as in the LenslessMic dataset."""
    path.parent.mkdir(exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("ffv1", rate=1)
        codec = stream.codec_context
        codec.height, codec.width, codec.pix_fmt = *frames.shape[1:], "gray"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="gray")))
        container.mux(stream.encode())
    return path
