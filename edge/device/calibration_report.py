"""Writes a diagnosis for a bug report. It holds no image through the mask, and so no secret."""

import itertools
import json
import os
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from calibration.procedure.diagnosis import Diagnosis
from edge.storage.files import write_atomically

_IMAGE_WIDTH_PX, _ROW_HEIGHT_PX, _PLOT_HEIGHT_PX = 900, 58, 200
_BAR_LEFT_PX, _LIMIT_MARK_PX = 30, 560
# A longer bar would extend past the image.
_MAX_BAR_SEVERITY = 1.55
_TEXT_COLOR, _WITHIN_LIMIT_COLOR, _OVER_LIMIT_COLOR = "#1a1a1a", "#1f5fa8", "#c0392b"


def write_calibration_report(
    directory: Path, diagnosis: Diagnosis, metadata: dict[str, Any]
) -> list[Path]:
    """Write a JSON file and a PNG chart under the first unused name, and return their paths."""
    names = ("calibration-report" + (f"-{n}" if n > 1 else "") for n in itertools.count(1))
    pairs = ([directory / f"{name}.json", directory / f"{name}.png"] for name in names)
    paths = next(pair for pair in pairs if not any(map(os.path.lexists, pair)))
    metrics = [
        {
            "cause": metric.cause,
            "value": float(f"{metric.value:.3g}"),
            "limit": metric.limit,
            "unit": metric.unit,
        }
        for metric in diagnosis.metrics
    ]
    with write_atomically(paths[0]) as file:
        document = {"version": version("lmic-edge"), **metadata, "figures": metrics}
        file.write(json.dumps(document, indent=2).encode() + b"\n")
    with write_atomically(paths[1]) as file:
        _render_chart(diagnosis).save(file, "PNG")
    return paths


def _render_chart(diagnosis: Diagnosis) -> Image.Image:
    """Draw one bar per metric, then plots of the flicker and the vibration."""
    top = 60 + _ROW_HEIGHT_PX * len(diagnosis.metrics)
    chart = Image.new("RGB", (_IMAGE_WIDTH_PX, top + _PLOT_HEIGHT_PX + 60), "white")
    draw, font = ImageDraw.Draw(chart), ImageFont.load_default(17)
    draw.text(
        (_BAR_LEFT_PX, 14),
        "Each cause of a poor link. A bar past the mark is past its limit.",
        _TEXT_COLOR,
        font,
    )
    for row, metric in enumerate(diagnosis.metrics):
        y = 52 + _ROW_HEIGHT_PX * row
        draw.text((_BAR_LEFT_PX, y), str(metric), _TEXT_COLOR, font)
        right = _BAR_LEFT_PX + (_LIMIT_MARK_PX - _BAR_LEFT_PX) * min(
            metric.severity, _MAX_BAR_SEVERITY
        )
        draw.rectangle(
            (_BAR_LEFT_PX, y + 25, right, y + 39),
            _OVER_LIMIT_COLOR if metric.severity > 1 else _WITHIN_LIMIT_COLOR,
        )
        draw.line((_LIMIT_MARK_PX, y + 22, _LIMIT_MARK_PX, y + 42), _TEXT_COLOR, 3)
    plots = (
        ("Flicker: gain down the rows of each still, +-20%", (diagnosis.row_gains - 1) / 0.2),
        ("Shake: shift of each still, +-2 bins", diagnosis.shifts.T / 2),
    )
    for left, (title, curves) in zip((_BAR_LEFT_PX, _IMAGE_WIDTH_PX // 2 + 15), plots, strict=True):
        box = (left, top + 30, left + _IMAGE_WIDTH_PX // 2 - 45, top + 30 + _PLOT_HEIGHT_PX)
        draw.text((left, top + 4), title, _TEXT_COLOR, font)
        draw.rectangle(box, outline=_TEXT_COLOR)
        for curve in curves:
            heights = np.interp(curve, (-1, 1), (box[3], box[1]))
            draw.line(
                list(zip(np.linspace(box[0], box[2], len(curve)), heights, strict=True)),
                _WITHIN_LIMIT_COLOR,
            )
    return chart
