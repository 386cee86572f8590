"""The commands `audit zebra`, `audit run` and `audit explain`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from edge.cli.common import (
    PATH_TYPE,
    force_option,
    format_table,
    home_option,
    json_option,
    print_result,
    print_stderr,
)
from edge.cli.progress import create_progress_bar
from edge.errors import InputError, LmicError
from edge.storage.files import require_writable_path, write_atomically

_PLOT_FORMATS = ("png", "svg", "pdf")
# The analog group size of each mode. 0 selects exact mode.
_GROUPS = {"exact": 0, "analog-1": 1, "analog-2": 2, "analog-3": 3}
_ATTACKS = ("psf", "nopsf", "plaintext", "film", "anonymity")
_KNOWN_PERCENTAGES = (0, 4, 7, 25, 50, 100)
# These row keys are too large for standard output, so only the HTML report has them.
_PAGE_ONLY_KEYS = ("audio", "ece_profile")

known_percentages_option = click.option(
    "--share",
    "known_percentages",
    type=click.IntRange(0, 100),
    multiple=True,
    default=_KNOWN_PERCENTAGES,
    help="Percentages of the mask that the psf attack knows.",
)
recognizer_option = click.option(
    "--recogniser",
    "recognizer",
    default="openai/whisper-tiny",
    help="A Whisper model or its directory.",
)
speaker_model_option = click.option(
    "--speaker-model", type=PATH_TYPE, help="An ONNX speaker encoder, replacing Resemblyzer."
)
attacker_speech_option = click.option(
    "--attacker-speech", type=PATH_TYPE, help="A directory of other speech to train attacks on."
)


@contextmanager
def require_audit_extra() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise LmicError(
            f"this command needs the audit extra ({error})",
            hint="in the checkout, run `pip install '.[audit]'`",
        ) from error


def _require_output(out: Path, force: bool, *inputs: Path) -> None:
    require_writable_path(out, force)
    if out.exists() and any(path.exists() and out.samefile(path) for path in inputs):
        raise InputError(f"{out} is an input", hint="name another output")


@click.group()
def audit() -> None:
    """Measure and explain what leaks."""


@audit.command()
@click.argument("scores", type=PATH_TYPE)
@click.argument("key", type=PATH_TYPE)
@click.option("--plot", type=PATH_TYPE, help="Draw the ECE profile to a .png, .svg or .pdf file.")
@force_option
@json_option
def zebra(scores: Path, key: Path, plot: Path | None, force: bool, as_json: bool) -> None:
    """Compute the EER, Cllr and the ZEBRA measures of speaker verification scores.

    SCORES has lines `enrol trial score`, and KEY lines `enrol trial target|nontarget`. Further
    columns are ignored. Scores may run either way: the way that discloses more is reported.
    """
    image_format = plot.suffix[1:].lower() if plot else ""
    if plot:
        if image_format not in _PLOT_FORMATS:
            raise click.UsageError("--plot must end in .png, .svg or .pdf")
        _require_output(plot, force, scores, key)
    with require_audit_extra():
        from edge.audit.metrics import zebra as metrics
        from edge.audit.text_files import read_trials

        if plot:
            from edge.audit.report import plots

    values, is_target, unlabeled_count = read_trials(scores, key)
    if unlabeled_count:
        print_stderr(
            f"warning: left out {unlabeled_count} scores of trials that {key} does not list"
        )
    if is_reversed := metrics.has_reversed_polarity(values, is_target):
        values = -values
        print_stderr(
            "warning: these scores disclose more with low meaning the same speaker, so are negated"
        )
    report = asdict(metrics.compute_zebra_metrics(values, is_target)) | {"reversed": is_reversed}
    report |= {"targets": int(is_target.sum()), "nontargets": int((~is_target).sum())}
    if plot:
        profile = metrics.compute_ece_profile(
            metrics.ScoreBins.from_scores(values, is_target).pool_adjacent_violators()
        )
        label = "{d_ece:.3f} bit, {log10_l:.2f}, {tag}".format(**report)
        with write_atomically(plot, force) as file:
            file.write(plots.encode_figure(plots.plot_ece_profiles({label: profile}), image_format))
    table = {
        name: f"{value:.5f}" if isinstance(value, float) else value
        for name, value in report.items()
    }
    print_result(as_json, report, format_table(table))


@audit.command(context_settings={"show_default": True})
@click.argument("corpus", type=PATH_TYPE)
@click.option("-o", "--out", type=PATH_TYPE, default="report.html", help="The report.")
@click.option("--seconds", type=click.IntRange(1, 60), default=12, help="Audio per speaker.")
@click.option(
    "--mode", "modes", type=click.Choice(list(_GROUPS)), multiple=True, help="Only these modes."
)
@click.option(
    "--attack", "attacks", type=click.Choice(_ATTACKS), multiple=True, help="Only these attacks."
)
@known_percentages_option
@click.option("--codec", help="The codec, if not the one that would record.")
@click.option("--seed", type=click.IntRange(0), default=0, help="Picks the simulated unit.")
@recognizer_option
@speaker_model_option
@attacker_speech_option
@force_option
@home_option
@json_option
def run(
    out: Path,
    modes: tuple[str, ...],
    attacks: tuple[str, ...],
    known_percentages: tuple[int, ...],
    force: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Record CORPUS on the simulated rig, attack it, and write a report.

    CORPUS is a directory of SPEAKER/clip audio. Finished rows are cached in OUT.state,
    so the same command resumes an interrupted run.
    """
    require_writable_path(out, force)
    with require_audit_extra():
        from edge.audit.report.page import render_report_page
        from edge.audit.report.verdict import compute_verdict
        from edge.audit.rows import Condition
        from edge.audit.runner import Audit, AuditPlan

    def track_progress(conditions: Iterable[Condition], row_count: int) -> Iterator[Condition]:
        for number, row in enumerate(conditions, 1):
            print_stderr(
                f"[{number}/{row_count}] " + ", ".join(filter(None, (row.mode, row.name, row.role)))
            )
            yield row

    groups = sorted({_GROUPS[mode] for mode in modes or _GROUPS})
    plan = AuditPlan(
        groups=groups,
        attacks=attacks or _ATTACKS,
        known_percentages=sorted(set(known_percentages)),
        **options,
    )
    cache_directory = out.with_name(f"{out.name}.state")
    print_stderr("Loading the corpus and models, and calibrating a simulated rig")
    results = Audit(plan, cache_directory).run_conditions(track_progress)
    verdict = compute_verdict(results["rows"])
    with write_atomically(out, force) as file:
        file.write(render_report_page(results, verdict, plan.known_percentages))
    rows = [
        {name: value for name, value in row.items() if name not in _PAGE_ONLY_KEYS}
        for row in results["rows"]
    ]
    report = results | {"verdict": verdict.status, "report": str(out), "rows": rows}
    footer = (
        f"Wrote {out}. It and {cache_directory}, which you may delete, "
        "hold some of the corpus's audio."
    )
    anonymity = [results["anonymity"]["summary"]] if results["anonymity"] else []
    print_result(
        as_json, report, "\n".join([verdict.headline, *verdict.details, *anonymity, footer])
    )


@audit.command(context_settings={"show_default": True})
@click.argument("audio", type=PATH_TYPE, nargs=-1, required=True)
@click.option("-o", "--out", type=PATH_TYPE, default="explanation.html", help="The report.")
@click.option("--word", help="Explain only this word, which is much quicker.")
@click.option("--unit", type=click.Choice(["word", "character"]), default="word")
@click.option(
    "--bands", "layout", type=click.Choice(["even", "log", "overlapping", "peaks"]), default="log"
)
@click.option("--band-count", type=click.IntRange(4, 64), default=16)
@click.option("--samples", type=click.IntRange(20, 100_000), default=2000, help="Perturbations.")
@click.option(
    "--recogniser",
    "recognizer",
    default="facebook/wav2vec2-base-960h",
    help="A wav2vec2 model or its directory.",
)
@force_option
@json_option
def explain(
    audio: tuple[Path, ...],
    out: Path,
    word: str | None,
    unit: str,
    layout: str,
    band_count: int,
    samples: int,
    recognizer: str,
    force: bool,
    as_json: bool,
) -> None:
    """Show which frequency bands a recognizer relied on for each word or character.

    Give several files to compare the words that they share.
    """
    _require_output(out, force, *audio)
    with require_audit_extra():
        from edge.audit.corpus import SAMPLE_RATE
        from edge.audit.explain.bands import make_bands
        from edge.audit.explain.characters import CharacterRecognizer, read_utterance
        from edge.audit.explain.explanation import compute_attributions
        from edge.audit.explain.page import ClipExplanation, render_explanation_page

    clips = [read_utterance(path) for path in audio]
    model = CharacterRecognizer(recognizer)
    transcriptions = [
        model.align_units(str(path), clip, unit == "word", word)
        for path, clip in zip(audio, clips, strict=True)
    ]
    seconds = (
        samples * sum(len(transcription.samples) for transcription in transcriptions) / SAMPLE_RATE
    )
    hint = "" if word else "; --word or fewer --samples is quicker"
    print_stderr(f"Recognising {seconds:,.0f} s of perturbed audio{hint}")
    explanations = []
    with create_progress_bar("Perturbing", samples * len(transcriptions), "samples") as bar:
        for transcription in transcriptions:
            bands = make_bands(layout, band_count, transcription.samples)
            attributions = compute_attributions(
                transcription.samples, transcription.compute_log_odds, bands, samples, bar.update
            )
            explanations.append(ClipExplanation(transcription, bands, attributions))
    with write_atomically(out, force) as file:
        file.write(render_explanation_page(explanations, recognizer, samples))
    lines = [line for clip in explanations for line in clip.format_summary()]
    report = {"report": str(out), "clips": [clip.to_dict() for clip in explanations]}
    print_result(as_json, report, "\n".join([*lines, f"Wrote {out}."]))
