"""The tables of an evaluation, and their output as CSV files and as a page."""

import csv
import io
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import soundfile

from edge.audit.corpus import SAMPLE_RATE
from edge.evaluation import tasks
from edge.evaluation.runner import METRIC_NAMES, Results, Row
from edge.storage.files import write_atomically

PAGE_NAME = "index.html"
_SAMPLE_SECONDS = 8


class _Column(NamedTuple):
    heading: str
    number_format: str
    scale: float = 1


_COLUMNS = {
    "psnr": _Column("PSNR dB", ".1f"),
    "ssim": _Column("SSIM", ".3f"),
    "mse": _Column("MSE", ".3g"),
    "si_sdr": _Column("SI-SDR dB", ".1f"),
    "mel_distance": _Column("mel", ".2f"),
    "stoi": _Column("STOI", ".3f"),
    "wer": _Column("WER %", ".1f", 100),
    "speaker_match": _Column("speaker %", ".0f", 100),
    "qm1": _Column("QM-1 %", ".1f", 100),
    "qm2": _Column("QM-2 %", ".1f", 100),
    "accepted": _Column("accepted %", ".0f", 100),
}
_TITLES = {
    tasks.METHODS: "Reconstruction",
    tasks.PSF_SWEEP: "Known fraction W of the mask",
    tasks.AUTHENTICATION: "Authentication",
}
_JSON_KEYS = {
    tasks.METHODS: "rows",
    tasks.CODEC: "codec",
    tasks.PSF_SWEEP: "psf_sweep",
    tasks.AUTHENTICATION: "authentication",
}
_PLOTTED_METRICS = ("psnr", "stoi")


class Table(NamedTuple):
    """The rows of one experiment on one source. The codec's own output leads the first table."""

    title: str
    rows: Sequence[Row]

    @property
    def metric_names(self) -> list[str]:
        return [name for name in METRIC_NAMES if any(name in row.values for row in self.rows)]

    @property
    def headings(self) -> list[str]:
        return ["method", "G", "clips", *(_COLUMNS[name].heading for name in self.metric_names)]

    def format_cells(self, row: Row) -> list[tuple[str, str]]:
        """Return the value and the interval under each heading. Either may be empty."""
        group = "" if row.label.experiment == tasks.CODEC else str(row.label.group)
        cells = [(row.label.method, ""), (group, ""), (str(len(row.clips)), "")]
        for name in self.metric_names:
            _, number_format, scale = _COLUMNS[name]
            value = format(scale * row.values[name], number_format) if name in row.values else ""
            limits = (format(scale * limit, number_format) for limit in row.intervals.get(name, ()))
            cells.append((value, "..".join(limits)))
        return cells

    def format_lines(self) -> list[Sequence[str]]:
        """Return the cells of a text table, with each row's intervals on a line below it."""
        lines: list[Sequence[str]] = [self.headings]
        for row in self.rows:
            values, intervals = zip(*self.format_cells(row), strict=True)
            lines += [values, intervals] if any(intervals) else [values]
        return lines


def make_tables(results: Results) -> list[Table]:
    rows_by_title: dict[str, list[Row]] = {}
    for row in sorted(results.rows, key=lambda row: row.label.experiment != tasks.CODEC):
        title = _TITLES.get(row.label.experiment, _TITLES[tasks.METHODS])
        rows_by_title.setdefault(f"{title}: {row.label.source}", []).append(row)
    return [Table(title, rows) for title, rows in rows_by_title.items()]


def summarize_results(results: Results) -> dict[str, Any]:
    """Return the command's JSON object."""
    return {
        "simulated": results.is_simulated,
        **{
            key: [row.to_dict() for row in results.rows if row.label.experiment == experiment]
            for experiment, key in _JSON_KEYS.items()
        },
        "skipped": [
            asdict(label) | {"clip": clip_name or None, "reason": reason, "hint": hint}
            for (_, reason, hint), items in results.skipped.items()
            for label, clip_name in items
        ],
        "notes": results.notes,
    }


def write_report(results: Results, directory: Path) -> None:
    """Write results.csv, clips.csv and the page into `directory`."""
    interval_columns = [f"{name}_{end}" for name in METRIC_NAMES for end in ("low", "high")]
    _write_csv(
        directory / "results.csv",
        ["clips", *METRIC_NAMES, *interval_columns],
        (
            asdict(row.label)
            | {"clips": len(row.clips)}
            | row.values
            | {f"{name}_low": low for name, (low, _) in row.intervals.items()}
            | {f"{name}_high": high for name, (_, high) in row.intervals.items()}
            for row in results.rows
        ),
    )
    _write_csv(
        directory / "clips.csv",
        ["clip", *METRIC_NAMES, "audio"],
        (
            asdict(row.label)
            | {"clip": clip.name, "audio": clip.audio_path}
            | {name: total / count for name, (total, count) in clip.scores.items()}
            for row in results.rows
            for clip in row.clips
        ),
    )
    with write_atomically(directory / PAGE_NAME, overwrite=True) as file:
        file.write(_render_results_page(results, directory))


def _write_csv(path: Path, columns: Sequence[str], rows: Iterable[dict[str, Any]]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, ["experiment", "source", "method", "group", *columns])
    writer.writeheader()
    writer.writerows(rows)
    with write_atomically(path, overwrite=True) as file:
        file.write(text.getvalue().encode(errors="backslashreplace"))


def _render_results_page(results: Results, directory: Path) -> bytes:
    from edge.audit.report.media import encode_audio_uri, render_page
    from edge.audit.report.plots import encode_image_uri, plot_estimates

    def encode_sample(row: Row) -> tuple[str, str] | None:
        """Return the name of the row's first audible clip, and its start as a data URI."""
        clip = next((clip for clip in row.clips if clip.audio_path), None)
        if clip is None:
            return None
        samples, _ = soundfile.read(directory / clip.audio_path, _SAMPLE_SECONDS * SAMPLE_RATE)
        return clip.name, encode_audio_uri(samples)

    def encode_plot(table: Table) -> str:
        panels = {
            _COLUMNS[name].heading: {
                f"{row.label.method}, G={row.label.group}": (
                    row.values[name],
                    row.intervals.get(name),
                )
                for row in table.rows
                if name in row.values and row.label.experiment != tasks.CODEC
            }
            for name in _PLOTTED_METRICS
        }
        panels = {heading: estimates for heading, estimates in panels.items() if estimates}
        return encode_image_uri(plot_estimates(panels)) if panels else ""

    return render_page(
        "evaluation.html",
        "edge.evaluation",
        title="Evaluation",
        notes=[*results.notes, *results.describe_skipped()],
        tables=make_tables(results),
        encode_sample=encode_sample,
        encode_plot=encode_plot,
    )
