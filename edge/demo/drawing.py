"""Draws the demo's figure, with one panel for each stage of the pipeline."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageDraw, ImageFont, ImageOps

from edge.demo.stages import PipelineStages
from models_onnx.arrays import Bools, Floats

_PANEL_SIZE, _MARGIN, _HEADING_HEIGHT, _CAPTION_HEIGHT = (340, 270), 28, 34, 56
_WAVEFORM_HEIGHT, _SPECTROGRAM_DB, _WINDOW_SECONDS = 70, 70, 0.032
_TEXT_COLOR, _CAPTION_COLOR, _WAVEFORM_COLOR, _HIGHLIGHT_COLOR = (
    "#1a1a1a",
    "#555555",
    "#1f5fa8",
    "#ffe2a8",
)


def draw_stages(stages: PipelineStages) -> Image.Image:
    frame_count, bit_count = len(stages.latents), stages.displayed_bits.size
    seconds = (stages.sample_range[1] - stages.sample_range[0]) / stages.sample_rate
    wrong_bits = [
        int((bits_read != stages.displayed_bits).sum())
        for bits_read in (stages.correct_key_bits, stages.wrong_key_bits)
    ]
    panels = [
        (
            "1  Sound",
            f"Its waveform and spectrogram. The\nmarked {seconds:.2f} s become one exposure.",
            _draw_audio_panel(stages.original, stages),
        ),
        (
            "2  Latent frames",
            f"The codec's {frame_count} frames for that\nspan, before they are quantized.",
            _draw_latent_tiles(stages.latents),
        ),
        (
            "3  Screen",
            f"Their codes, protected and\nscrambled: {bit_count:,} bits in color.",
            _draw_cells(stages.displayed_bits),
        ),
        (
            "4  PSF (the secret)",
            "What the mask makes of one point\nof light, as calibration measured it.",
            _draw_stretched_image(stages.psf),
        ),
        (
            "5  Sensor",
            "What the camera saw. Only this is\nstored, encrypted and signed.",
            _draw_stretched_image(stages.sensor_image),
        ),
        (
            "6  Read with a wrong PSF",
            f"{wrong_bits[1] / bit_count:.0%} of the bits are wrong.\nGuessing gives 50%.",
            _draw_cells(stages.wrong_key_bits),
        ),
        (
            "7  Read with the right key",
            f"{wrong_bits[0]} of {bit_count:,} bits are wrong,\nbefore error correction.",
            _draw_cells(stages.correct_key_bits),
        ),
        (
            "8  Sound again",
            f"Decoded, at {stages.kbps:g} kbit/s.\nThe rig in this picture is simulated.",
            _draw_audio_panel(stages.decoded, stages),
        ),
    ]
    pitch = (_PANEL_SIZE[0] + _MARGIN, _HEADING_HEIGHT + _PANEL_SIZE[1] + _CAPTION_HEIGHT + _MARGIN)
    canvas = Image.new("RGB", (4 * pitch[0] + _MARGIN, 2 * pitch[1] + _MARGIN // 2), "white")
    drawer = ImageDraw.Draw(canvas)
    for index, (heading, caption, panel) in enumerate(panels):
        left, top = _MARGIN + index % 4 * pitch[0], _MARGIN + index // 4 * pitch[1]
        drawer.text((left, top), heading, _TEXT_COLOR, ImageFont.load_default(23))
        canvas.paste(panel, (left, top + _HEADING_HEIGHT))
        drawer.text(
            (left, top + _HEADING_HEIGHT + _PANEL_SIZE[1] + 8),
            caption,
            _CAPTION_COLOR,
            ImageFont.load_default(18),
        )
    return canvas


def _draw_audio_panel(samples: Floats, stages: PipelineStages) -> Image.Image:
    """Draw a waveform above a spectrogram, scaled to the original audio's peak."""
    peak_db = _compute_spectrogram_db(stages.original, stages.sample_rate).max()
    intensity = (
        1 + (_compute_spectrogram_db(samples, stages.sample_rate) - peak_db) / _SPECTROGRAM_DB
    )
    shades = Image.fromarray((255 * intensity.clip(0, 1)).astype(np.uint8)[::-1])
    size = _PANEL_SIZE[0], _PANEL_SIZE[1] - _WAVEFORM_HEIGHT
    panel = Image.new("RGB", _PANEL_SIZE)
    panel.paste(_draw_waveform(samples, stages.sample_range))
    panel.paste(
        ImageOps.colorize(shades.resize(size), "white", _TEXT_COLOR, _WAVEFORM_COLOR),
        (0, _WAVEFORM_HEIGHT),
    )
    return panel


def _compute_spectrogram_db(samples: Floats, sample_rate: int) -> Floats:
    """Return the Hann-windowed STFT magnitude in dB, shaped (frequencies, frames)."""
    size = round(_WINDOW_SECONDS * sample_rate)
    windows = sliding_window_view(np.pad(samples, size // 2), size)[:: size // 8]
    return np.asarray(20 * np.log10(np.abs(np.fft.rfft(windows * np.hanning(size))).T + 1e-6))


def _draw_waveform(samples: Floats, sample_range: tuple[int, int]) -> Image.Image:
    width, height = _PANEL_SIZE[0], _WAVEFORM_HEIGHT
    panel = Image.new("RGB", (width, height), "#f3f3f3")
    drawer = ImageDraw.Draw(panel)
    drawer.rectangle(
        (sample_range[0] * width / len(samples), 0, sample_range[1] * width / len(samples), height),
        _HIGHLIGHT_COLOR,
    )
    scaled = height / 2 * (1 - 0.95 * samples / max(float(np.abs(samples).max()), 1e-4))
    for x, column in enumerate(np.array_split(scaled, width)):
        if len(column):
            drawer.line((x, float(column.min()), x, float(column.max())), _WAVEFORM_COLOR)
    return panel


def _draw_latent_tiles(latents: Floats) -> Image.Image:
    """Draw each row of `latents`, shaped (frames, dimensions), as a square tile."""
    side, column_count = math.isqrt(latents.shape[1]), math.ceil(math.sqrt(1.25 * len(latents)))
    tiles = np.ones((column_count * math.ceil(len(latents) / column_count), side + 1, side + 1))
    value_range = np.maximum(np.ptp(latents, axis=1, keepdims=True), 1e-9)
    levels = (latents - latents.min(axis=1, keepdims=True)) / value_range
    tiles[: len(latents), :side, :side] = levels.reshape(-1, side, side)
    canvas = np.vstack(
        [np.hstack(list(row)) for row in tiles.reshape(-1, column_count, side + 1, side + 1)]
    )
    return _resize_to_panel(np.stack([canvas[:-1, :-1]] * 3), Image.Resampling.NEAREST)


def _draw_cells(bits: Bools) -> Image.Image:
    return _resize_to_panel(bits.astype(np.float32), Image.Resampling.NEAREST)


def _draw_stretched_image(image: Floats) -> Image.Image:
    """Draw `image` with each channel's contrast stretched between two quantiles."""
    low, high = np.quantile(image, (0.02, 0.998), axis=(1, 2), keepdims=True)
    return _resize_to_panel((image - low) / (high - low), Image.Resampling.BICUBIC)


def _resize_to_panel(image: Floats, resampling: Image.Resampling) -> Image.Image:
    pixels = (255 * image.clip(0, 1)).astype(np.uint8).transpose(1, 2, 0)
    return Image.fromarray(pixels).resize(_PANEL_SIZE, resampling)
