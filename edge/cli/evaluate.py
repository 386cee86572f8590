"""The `evaluate` command."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from edge.cli.audit import (
    attacker_speech_option,
    known_percentages_option,
    recognizer_option,
    require_audit_extra,
    speaker_model_option,
)
from edge.cli.common import (
    PATH_TYPE,
    format_columns,
    home_option,
    json_option,
    make_key_option,
    passphrase_option,
    print_result,
    print_stderr,
    reject_options,
)
from edge.cli.simulated_rig import RIG_PARAMETER_NAMES, field_option, seed_option, select_device
from edge.errors import InputError

if TYPE_CHECKING:
    from edge.evaluation.runner import Results
    from edge.evaluation.tasks import Task

_EXPERIMENTS = ("methods", "psf-sweep", "authentication")
_CORPUS_PARAMETERS = (
    *("seconds", "experiments", "known_percentages", "attacker_speech"),
    *RIG_PARAMETER_NAMES,
)
_ALL_GROUPS = (1, 2, 3, 4)


@click.command(context_settings={"show_default": True})
@click.argument("source", metavar="DIR", type=PATH_TYPE)
@click.option(
    "--method",
    "method_names",
    metavar="M",
    multiple=True,
    help="admm-100, unrolled, unrolled-no-prior, nopsf, learned or module:function; repeatable.  "
    "[default: the first four]",
)
@click.option(
    "--model",
    "model_paths",
    type=PATH_TYPE,
    multiple=True,
    help="A model for `learned`, from `train`.",
)
@click.option("--group", "groups", type=click.IntRange(1, 9), multiple=True, help="Only this G.")
@click.option("--codec", "codec_name", help="The codec, if not the dataset's or the recorder's.")
@click.option(
    "--metrics",
    type=click.Choice(["image", "audio", "all"]),
    default="all",
    help="`audio` omits WER and speaker match, which are the slowest.",
)
@click.option(
    "-o", "--out", type=PATH_TYPE, help="Write audio, CSV files and a page here; resumable."
)
@click.option("--limit", type=click.IntRange(1), help="Dataset: utterances to score in each set.")
@click.option("--seconds", type=click.IntRange(1, 3600), default=60, help="Corpus: audio to score.")
@click.option(
    "--experiment",
    "experiments",
    type=click.Choice(_EXPERIMENTS),
    multiple=True,
    help="Corpus: only this experiment.  [default: all, or `methods` with --method or --model]",
)
@known_percentages_option
@attacker_speech_option
@seed_option
@field_option
@make_key_option(required=False)
@recognizer_option
@speaker_model_option
@home_option
@passphrase_option
@json_option
def evaluate(
    source: Path,
    method_names: tuple[str, ...],
    model_paths: tuple[Path, ...],
    groups: tuple[int, ...],
    codec_name: str | None,
    metrics: str,
    out: Path | None,
    limit: int | None,
    seconds: int,
    experiments: tuple[str, ...],
    known_percentages: tuple[int, ...],
    attacker_speech: Path | None,
    seed: int,
    field: bool,
    key_path: Path | None,
    recognizer: str,
    speaker_model: Path | None,
    home: Path,
    passphrase_file: Path | None,
    as_json: bool,
) -> None:
    """Score reconstruction methods with the LenslessMic paper's metrics.

    DIR is a partition of the paper's dataset, an .npz file of pairs, or a directory of speech.
    Speech passes through a newly calibrated simulated rig or, with --psf, through the simulated rig
    that is enrolled in --home.
    """
    if not source.exists():
        raise InputError(f"{source} does not exist", hint="give a dataset or a directory of speech")
    with require_audit_extra(), _open_output_directory(out) as directory:
        from edge.config import load_config
        from edge.evaluation import corpus_plan, dataset_plan, report, runner
        from edge.evaluation.dataset import find_capture_sets
        from edge.evaluation.methods import load_methods
        from edge.evaluation.scoring import Scorer, SpeechModels
        from edge.record.pipeline import load_codec

        methods = load_methods(method_names, model_paths)
        models = SpeechModels(recognizer, speaker_model) if metrics == "all" else None
        if capture_sets := find_capture_sets(source):
            reject_options(_CORPUS_PARAMETERS, f"a speech corpus, but {source} holds captures")
            plan = dataset_plan.plan_dataset(
                capture_sets,
                dataset_plan.DatasetOptions(
                    methods, groups, limit, codec_name, metrics != "image", models
                ),
            )
        else:
            clips = corpus_plan.select_clips(source, seconds)
            reject_options(["limit"], f"a dataset, but {source} is a speech corpus")
            codec = load_codec(load_config(home), codec_name)
            experiments = experiments or (("methods",) if method_names or model_paths else ())
            options = corpus_plan.CorpusOptions(
                methods,
                sorted(set(groups or _ALL_GROUPS)),
                experiments or _EXPERIMENTS,
                sorted(set(known_percentages)),
                attacker_speech,
            )
            cache_directory = runner.prepare_output_directory(directory)
            device = select_device(seed, field, key_path, passphrase_file, home, cache_directory)
            scorer = Scorer(None if metrics == "image" else codec, models)
            plan = corpus_plan.plan_corpus(clips, codec, device, scorer, options)
        results = runner.run_plan(
            plan, directory, bool(out), _make_progress_printer(len(plan.tasks))
        )
        _require_reconstructions(results)
        lines = [
            f"{table.title}\n{format_columns(table.format_lines())}\n"
            for table in report.make_tables(results)
        ]
        if any(row.intervals for row in results.rows):
            lines.append("The line below each row has its 95% confidence intervals.")
        lines += [*results.notes, *results.describe_skipped()]
        if out:
            report.write_report(results, out)
            lines.append(f"Wrote {out / report.PAGE_NAME}, with CSV files and any audio beside it.")
    summary = report.summarize_results(results) | {"out": out and str(out)}
    print_result(as_json, summary, "\n".join(lines))


@contextmanager
def _open_output_directory(out: Path | None) -> Iterator[Path]:
    if out:
        yield out
    else:
        with tempfile.TemporaryDirectory() as directory_name:
            yield Path(directory_name)


def _make_progress_printer(task_count: int) -> Callable[["Task"], None]:
    numbers = iter(range(1, task_count + 1))

    def print_progress(task: "Task") -> None:
        label = task.label
        subject = task.clip_name or label.source
        print_stderr(f"[{next(numbers)}/{task_count}] {subject}, {label.method}, G={label.group}")

    return print_progress


def _require_reconstructions(results: "Results") -> None:
    """Raise the first reason for skipping a task, if no method produced a score."""
    if any("psnr" in row.values for row in results.rows):
        return
    (source, reason, hint), *others = results.skipped
    suffix = f" (and {len(others)} more reasons)" if others else ""
    raise InputError(f"nothing could be scored in {source}: {reason}{suffix}", hint=hint)
