"""The `train` command."""

import tempfile
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

import click

from edge.cli.common import (
    PATH_TYPE,
    force_option,
    home_option,
    json_option,
    make_key_option,
    passphrase_option,
    print_result,
    reject_options,
)
from edge.cli.progress import create_progress_bar
from edge.cli.simulated_rig import RIG_PARAMETER_NAMES, field_option, seed_option, select_device
from edge.errors import InputError, LmicError
from edge.storage.files import require_writable_path, write_atomically

if TYPE_CHECKING:
    from edge.evaluation.dataset import CaptureSet
    from edge.training.captures import CaptureTrainingSet
    from models_onnx.arrays import Floats
    from models_onnx.codecs.runtime import Codec

_RIG_PARAMETERS = ("group", "codec_name", *RIG_PARAMETER_NAMES)
# The reported loss is the mean over this many final steps.
_REPORTED_STEP_COUNT = 50


@click.command(context_settings={"show_default": True})
@click.argument("source", metavar="[DIR]", type=PATH_TYPE, required=False)
@click.option("-o", "--out", type=PATH_TYPE, default="learned.onnx", help="The model to write.")
@click.option("--init", "initial_path", type=PATH_TYPE, help="Fine-tune this model.")
@click.option(
    "--random", "is_random", is_flag=True, help="Rig: train on random frames, without DIR."
)
@click.option(
    "--steps",
    "step_count",
    type=click.IntRange(1, 10**7),
    help="More steps take longer and gain more.",
)
@click.option("--group", type=click.IntRange(1, 4), default=4, help="Rig: G, the frames on a side.")
@click.option("--codec", "codec_name", help="Rig: the codec, if not the recorder's.")
@seed_option
@field_option
@make_key_option(required=False)
@force_option
@home_option
@passphrase_option
@json_option
def train(
    source: Path | None,
    out: Path,
    initial_path: Path | None,
    is_random: bool,
    step_count: int | None,
    group: int,
    codec_name: str | None,
    seed: int,
    field: bool,
    key_path: Path | None,
    force: bool,
    home: Path,
    passphrase_file: Path | None,
    as_json: bool,
) -> None:
    """Train the learned decoder, for `evaluate --model` and `reconstruct --model`.

    DIR is a lensless_TAG directory of the paper's dataset, an .npz file of pairs, or a directory of
    speech. Speech and random frames pass through a newly calibrated simulated rig or, with --psf,
    through the simulated rig that is enrolled in --home.
    """
    if is_random == (source is not None):
        raise click.UsageError("give either DIR or --random")
    if out.suffix != ".onnx":
        raise click.BadParameter(f"{out} must end in .onnx", param_hint="'-o' / '--out'")
    if source and not source.exists():
        raise InputError(f"{source} does not exist", hint="give a dataset or a directory of speech")
    require_writable_path(out, force)

    from edge.config import load_config
    from edge.evaluation.dataset import find_capture_sets
    from edge.record.pipeline import load_codec
    from models_onnx.learned.runtime import DecoderInfo, LearnedDecoder

    initial = LearnedDecoder(initial_path) if initial_path else None
    try:
        import torch
    except ImportError as error:
        raise LmicError(
            f"this command needs the train extra ({error})",
            hint="in the checkout, run `pip install '.[train]'`",
        ) from error
    from edge.training.rig import RigTrainingSet
    from models_onnx.training.learned.export import export_decoder, load_parameters
    from models_onnx.training.learned.loop import train_network
    from models_onnx.training.learned.network import LearnedAdmm

    torch.manual_seed(0)
    training_set: CaptureTrainingSet | RigTrainingSet
    if source and (capture_sets := find_capture_sets(source)):
        reject_options(_RIG_PARAMETERS, f"a simulated rig, but {source} holds captures")
        training_set = _prepare_captures(source, capture_sets)
    else:
        codec = load_codec(load_config(home), codec_name)
        if initial:
            initial.require_problem(
                DecoderInfo("rig", codec.info.name, group**2, codec.info.latent_size)
            )
        with tempfile.TemporaryDirectory() as directory:
            device = select_device(seed, field, key_path, passphrase_file, home, Path(directory))
            latents = _prepare_latents(
                source, codec, step_count or RigTrainingSet.default_step_count
            )
            training_set = RigTrainingSet(*device.calibration, codec, group, latents)

    info = training_set.info
    network = LearnedAdmm(info.frames_per_exposure, info.frame_size)
    if initial:
        initial.require_problem(info)
        load_parameters(network, initial)
    else:
        training_set.initialize_network(network)
    step_count = step_count or training_set.default_step_count
    with create_progress_bar("Training", step_count, "steps") as bar:
        for phase in training_set.plan_phases(step_count):
            losses = train_network(network, phase, training_set.frame_count, bar.update)
    with write_atomically(out, force) as file:
        file.write(export_decoder(network, info, training_set.frame_prior))

    summary = {
        "target": info.target,
        "frames": training_set.frame_count,
        "steps": step_count,
        "parameters": sum(parameter.numel() for parameter in network.parameters()),
        "loss": round(fmean(losses[-_REPORTED_STEP_COUNT:]), 4),
        "out": str(out),
    }
    text = "Wrote {out}: {steps} steps on {frames} frames, with a final training loss of {loss}."
    print_result(as_json, summary, text.format(**summary))


def _prepare_captures(source: Path, capture_sets: "list[CaptureSet]") -> "CaptureTrainingSet":
    from edge.training.captures import CaptureTrainingSet

    if len(capture_sets) > 1:
        names = ", ".join(capture_set.name for capture_set in capture_sets)
        raise InputError(
            f"{source} holds {len(capture_sets)} sets of captures: {names}",
            hint="give one of those directories, since a model serves one codec and grouping",
        )
    with create_progress_bar("Fitting the optics", None, "steps") as bar:
        return CaptureTrainingSet(capture_sets[0], bar.update)


def _prepare_latents(source: Path | None, codec: "Codec", step_count: int) -> "Floats":
    """Return the latent frames of the speech in `source`, or random frames if it is None."""
    import numpy as np

    from edge.training.rig import draw_random_frames, encode_speech
    from models_onnx.audio_paths import find_audio_files

    rng = np.random.default_rng(0)
    if source is None:
        return draw_random_frames(codec, step_count, rng)
    if not (paths := find_audio_files(source)):
        raise InputError(
            f"{source} has no CODEC/lensless_TAG/NAME.mkv, no pairs.npz, and no audio file",
            hint="give a partition of the LenslessMic dataset, or a directory of speech",
        )
    with create_progress_bar("Encoding", None, "frames") as bar:
        return encode_speech([paths[i] for i in rng.permutation(len(paths))], codec, bar.update)
