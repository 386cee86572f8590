"""Writes a partition of the LenslessMic dataset as its source code does, with simulated optics."""

import numpy as np
import soundfile
import torch

from calibration.signals.patterns import Grid, Picture
from edge.rig.sim.optics import SimulatedOptics
from edge.sim_config import SimSettings
from models_onnx.codecs import catalog
from tests.support.captures import write_video
from tests.support.device import load_speech

CODEC_DIRECTORY_NAME = "16x16_130_16khz"
CAPTURE_DIRECTORY_NAME = "lensless_measurement_group_2_2_0_0"
_FRAME_SIDE, _CELL_PIXELS = 16, 28


def write_partition(directory):
    """Mask 0 has a short and a long utterance, and mask 1 has only one."""
    speech = 0.5 * load_speech(4)
    write_utterance(directory, "a-short", speech[8000:17_600], "these words", 0)
    write_utterance(directory, "b-long", speech[17_600:], "were turned into light", 0)
    write_utterance(directory, "c-alone", speech[8000:16_000], "these", 1)
    return directory


def write_utterance(partition, name, audio, transcript, mask_label):
    """Write one utterance, encoded with `lite` and captured in groups of 2x2 frames."""
    lensed_directory = partition / CODEC_DIRECTORY_NAME / "lensed"
    capture_directory = lensed_directory.with_name(CAPTURE_DIRECTORY_NAME)
    for directory in (partition / "audio", lensed_directory, capture_directory / "masks"):
        directory.mkdir(parents=True, exist_ok=True)
    soundfile.write(partition / "audio" / f"{name}.flac", audio, 16000)
    (partition / "audio" / f"{name}.txt").write_text(transcript)

    latents = catalog.load_codec("lite").create_encoder().process_all(audio / np.abs(audio).max())
    minimums, maximums = latents.min(axis=1, keepdims=True), latents.max(axis=1, keepdims=True)
    frames = (255 * (latents - minimums) / (maximums - minimums)).astype(np.uint8)
    frames = frames.reshape(-1, _FRAME_SIDE, _FRAME_SIDE)
    write_video(lensed_directory / f"{name}.mkv", frames)
    for suffix, values in (("min", minimums), ("max", maximums)):
        tensors = [torch.tensor(value).reshape(1, 1, 1, 1, 1) for value in values]
        torch.save(tensors, lensed_directory / f"{name}_{suffix}_vals.pth")

    mask = np.random.default_rng(mask_label).uniform(0, 1, (54, 24))
    np.save(capture_directory / "masks" / f"mask_{mask_label}.npy", mask)
    (capture_directory / f"{name}.txt").write_text(str(mask_label))
    padded = [*frames, *[np.zeros_like(frames[0])] * (-len(frames) % 4)]
    pictures = [
        np.block([padded[start : start + 2], padded[start + 2 : start + 4]])
        for start in range(0, len(padded), 4)
    ]
    write_video(capture_directory / f"{name}.mkv", _capture_pictures(pictures, mask))


def _capture_pictures(pictures, mask):
    optics = SimulatedOptics(SimSettings(), np.random.default_rng(0), np.random.default_rng(0))
    levels = np.moveaxis(mask.reshape((3, 18, 24), order="F"), 0, -1)
    optics.set_mask(np.ascontiguousarray(255 * levels, np.uint8))
    side = 2 * _FRAME_SIDE
    grid = Grid(1, 1, 0, 0, 1200, 1920).make_centered_grid(side, side, _CELL_PIXELS, _CELL_PIXELS)

    def render_gray(picture):
        return optics.compute_electron_rate(Picture(grid, np.stack([picture] * 3))).mean(axis=0)

    # The exposure depends on the mask alone, so it is the same for all of its utterances.
    full_scale = render_gray(np.full((side, side), 180, np.uint8)).max()
    intensity = np.stack(list(map(render_gray, pictures))) / full_scale
    noise = np.random.default_rng(len(pictures)).normal(size=intensity.shape)
    return (
        (255 * (intensity + 0.002 * np.sqrt(intensity) * noise))
        .round()
        .clip(0, 255)
        .astype(np.uint8)
    )
