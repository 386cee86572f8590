"""The HTML report of `audit explain`."""

import itertools
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy import signal

from edge.audit.corpus import SAMPLE_RATE
from edge.audit.explain.bands import NYQUIST_HZ, compute_band_membership
from edge.audit.explain.characters import Transcription, join_characters
from edge.audit.explain.explanation import METHODS, Attribution
from edge.audit.report.media import encode_audio_uri, render_page
from edge.audit.report.plots import encode_image_uri
from models_onnx.arrays import Floats

_FREQUENCIES_HZ = np.geomspace(60, NYQUIST_HZ, 300)
_TICKS_HZ = (100, 250, 500, 1000, 2000, 4000, 8000)


@dataclass(frozen=True)
class ClipExplanation:
    """The frequency-band attributions of each word or character in one clip."""

    transcription: Transcription
    bands: Floats
    attributions: list[dict[str, Attribution]]

    def to_dict(self) -> dict[str, Any]:
        def describe_attribution(attribution: Attribution) -> dict[str, Any]:
            top = self.bands[np.argmax(attribution.importance)].tolist()
            return asdict(attribution) | {"top_band_hz": top, "confirmed": attribution.is_confirmed}

        transcription = self.transcription
        units = [
            {
                "text": join_characters(unit),
                "seconds": transcription.get_span_seconds(unit),
                "methods": {
                    name: describe_attribution(attribution) for name, attribution in methods.items()
                },
            }
            for unit, methods in zip(transcription.units, self.attributions, strict=True)
        ]
        header = {"file": transcription.name, "transcript": transcription.transcript}
        return header | {"bands_hz": self.bands.tolist(), "units": units}

    def format_summary(self) -> list[str]:
        template = "{0} {top_band_hz[0]:.0f}-{top_band_hz[1]:.0f} Hz (R2 {r2:.2f})"
        return [self.transcription.name] + [
            f"  {unit['text']:12}  "
            + ", ".join(
                template.format(name, **attribution)
                for name, attribution in unit["methods"].items()
            )
            for unit in self.to_dict()["units"]
        ]

    def compute_importance_curve(self, unit_index: int, method: str) -> Floats:
        """Return the importance at `_FREQUENCIES_HZ`, which is comparable across band layouts."""
        membership = compute_band_membership(self.bands, _FREQUENCIES_HZ)
        return np.asarray(
            self.attributions[unit_index][method].importance @ membership / membership.sum(axis=0)
        )


def render_explanation_page(
    clips: Sequence[ClipExplanation], recognizer: str, perturbation_count: int
) -> bytes:
    checks = [
        attribution.is_confirmed
        for clip in clips
        for unit in clip.attributions
        for attribution in unit.values()
    ]
    return render_page(
        "explanation.html",
        title="What the recognizer listened to",
        recognizer=recognizer,
        samples=perturbation_count,
        confirmed=sum(checks),
        total=len(checks),
        shared=_compare_shared_units(clips),
        clips=[
            clip.to_dict()
            | {
                "audio": encode_audio_uri(clip.transcription.samples),
                "image": encode_image_uri(_plot_importance(clip)),
            }
            for clip in clips
        ],
    )


def _plot_importance(clip: ClipExplanation) -> Figure:
    """Plot each unit's band importances over the spectrogram, with one panel per method."""
    transcription = clip.transcription
    frequencies_hz, times, power = signal.spectrogram(
        transcription.samples, SAMPLE_RATE, "hann", 400, 320, 1024
    )
    decibels = 10 * np.log10(power / (power.max() + 1e-30) + 1e-7)
    curves = {
        method: [
            clip.compute_importance_curve(unit, method) for unit in range(len(transcription.units))
        ]
        for method in METHODS
    }
    color_limit = (
        max(float(np.abs(method_curves).max()) for method_curves in curves.values()) or 1.0
    )
    figure = Figure((min(24, max(8, 3 * times[-1])), 6), layout="constrained")
    panels = figure.subplots(len(METHODS), sharex=True)
    for axes, method in zip(panels, METHODS, strict=True):
        axes.pcolormesh(
            transcription.start_seconds + times, frequencies_hz, decibels, cmap="Greys", vmax=20
        )
        for unit, curve in zip(transcription.units, curves[method], strict=True):
            start, end = transcription.get_span_seconds(unit)
            opacity = 0.8 * np.sqrt(np.abs(curve[:-1, None]) / color_limit)
            mesh = axes.pcolormesh(
                [start, end],
                _FREQUENCIES_HZ,
                curve[:-1, None],
                cmap="bwr",
                clim=(-color_limit, color_limit),
            )
            mesh.set_alpha(opacity)
            axes.text(
                (start + end) / 2,
                1.05 * NYQUIST_HZ,
                join_characters(unit),
                ha="center",
                va="bottom",
            )
        axes.set(
            yscale="log", ylim=(_FREQUENCIES_HZ[0], NYQUIST_HZ), ylabel=f"{method}: frequency (Hz)"
        )
        axes.set_yticks(_TICKS_HZ, map(str, _TICKS_HZ))
        axes.minorticks_off()
    panels[-1].set_xlabel("time (s)")
    figure.colorbar(mesh, ax=panels, label="log odds that the band adds")
    return figure


def _compare_shared_units(clips: Sequence[ClipExplanation]) -> list[dict[str, Any]]:
    """Compare the first occurrences of each word or character that several clips share."""
    occurrences: dict[str, dict[int, int]] = {}
    for number, clip in enumerate(clips, 1):
        for index, unit in enumerate(clip.transcription.units):
            occurrences.setdefault(join_characters(unit), {}).setdefault(number, index)
    comparisons = []
    for text, unit_indices in occurrences.items():
        if len(unit_indices) < 2:
            continue
        figure = Figure((10, 3), layout="constrained")
        for axes, method in zip(figure.subplots(1, 2, sharey=True), METHODS, strict=True):
            for number, index in unit_indices.items():
                axes.plot(
                    _FREQUENCIES_HZ,
                    clips[number - 1].compute_importance_curve(index, method),
                    label=f"clip {number}",
                )
            axes.set(title=method, xscale="log", xlabel="frequency (Hz)", ylabel="log odds added")
            axes.set_xticks(_TICKS_HZ, map(str, _TICKS_HZ))
            axes.legend(frameon=False)
        curves = {
            number: clips[number - 1].compute_importance_curve(index, "LIME")
            for number, index in unit_indices.items()
        }
        pairs = [
            (first, second, np.corrcoef(curves[first], curves[second])[0, 1])
            for first, second in itertools.combinations(curves, 2)
        ]
        comparisons.append({"text": text, "image": encode_image_uri(figure), "pairs": pairs})
    return comparisons
