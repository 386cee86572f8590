"""`lmic-edge models`: lists, fetches and tests the audio codecs."""

import shutil
from dataclasses import asdict
from pathlib import Path

import click

from edge.cli.common import PATH_TYPE, force_option, json_option, print_result, print_stderr
from edge.cli.progress import create_progress_bar, set_progress
from edge.cli.record import channel_option, kbps_option, track_option
from models_onnx.codecs.description import DAC, PUBLISHED_CODECS, REVISION_PATTERN, CodecInfo


@click.group()
def models() -> None:
    """List and try the audio codecs, and fetch models."""


@models.command("list")
@json_option
def list_codecs(as_json: bool) -> None:
    """Show the installed codecs and the default one, and verify their files."""
    from models_onnx.codecs import catalog
    from models_onnx.errors import ModelError

    installed, default = catalog.list_installed_codecs(), catalog.get_default_codec_name()
    codecs = [info for info in installed.values() if isinstance(info, CodecInfo)]
    errors = {name: error for name, error in installed.items() if isinstance(error, ModelError)}
    lines = [
        f"{info.name:10} {info.sample_rate} Hz, {info.kbps_range_text}, "
        f"weights {info.weights_sha256[:12]}{' (default)' if info.name == default else ''}"
        for info in codecs
    ]
    lines += [f"{name:10} broken: {error} ({error.hint})" for name, error in errors.items()]
    lines += [
        f"{name:10} not installed: `lmic-edge models fetch {name}` gets it"
        for name in PUBLISHED_CODECS
        if name not in installed
    ]
    result = {
        "default": default,
        "codecs": list(map(asdict, codecs)),
        "broken": {name: str(error) for name, error in errors.items()},
    }
    print_result(as_json, result, "\n".join(lines))


@models.command()
@click.argument("name", type=click.Choice([*PUBLISHED_CODECS, "whisper-base"]), default=DAC)
@click.option(
    "--from",
    "source",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Use the published files in this directory, not Hugging Face.",
)
@click.option(
    "--revision",
    metavar="COMMIT",
    help="Get the codec's weights from this commit, tag or branch.  [default: the latest]",
)
@click.option("--force", is_flag=True, help="Replace the model if it is installed.")
@click.option(
    "--if-real-time",
    is_flag=True,
    help="Install a new codec only if this machine encodes with it faster than a microphone.",
)
@json_option
def fetch(
    name: str,
    source: Path | None,
    revision: str | None,
    force: bool,
    if_real_time: bool,
    as_json: bool,
) -> None:
    """Install a published model.

    dac-16khz is the Descript Audio Codec, which becomes the default. dac-24khz and xcodec
    are chosen with --codec. whisper-base is what `play --anonymize` needs.
    """
    if source and revision and not REVISION_PATTERN.fullmatch(revision):
        raise click.UsageError(
            f"with --from, --revision must be a commit's 40 hexadecimal digits, not {revision!r}"
        )
    if name in PUBLISHED_CODECS:
        _fetch_codec(name, source, revision, force, if_real_time, as_json)
    elif if_real_time or revision:
        option = "--if-real-time" if if_real_time else "--revision"
        raise click.UsageError(f"{option} applies only to a codec")
    else:
        _fetch_backbone(source, force, as_json)


def _fetch_backbone(source: Path | None, force: bool, as_json: bool) -> None:
    from models_onnx.anonymizer import backbone

    # Only one set of weights is accepted, so replacing an installation loses nothing.
    if force or source:
        backbone.install_backbone(source)
    else:
        backbone.install_if_missing(print_stderr)
    result = {"name": backbone.MODEL_NAME, "folder": str(backbone.get_graph_path().parent)}
    print_result(as_json, result, "{name} is installed in {folder}".format(**result))


def _fetch_codec(
    name: str,
    source: Path | None,
    revision: str | None,
    force: bool,
    if_real_time: bool,
    as_json: bool,
) -> None:
    from models_onnx.codecs import catalog
    from models_onnx.codecs.description import read_info
    from models_onnx.codecs.integrity import verify_codec_directory
    from models_onnx.errors import ModelError

    directory = catalog.get_codec_directories()[name]
    is_new = not catalog.is_installed(name)
    if if_real_time and is_new and (reason := _check_requirements(name)):
        _print_skipped_install(reason, as_json)
        return
    if force or is_new:
        _install_codec(name, source, revision)
    elif source or (revision and revision != read_info(directory).revision):
        raise ModelError(
            f"{name} is already installed, and bundles made with it play only with its weights",
            hint="pass --force to replace it",
        )
    if if_real_time and is_new and (speed_error := _check_encoding_speed(name)):
        shutil.rmtree(directory)
        _print_skipped_install(speed_error, as_json)
        return
    info = read_info(directory)
    verify_codec_directory(directory, info)
    result = {**asdict(info), "folder": str(directory)}
    usage_hint = "is the default codec" if name == DAC else f"`--codec {name}` chooses it"
    print_result(as_json, result, f"{name} is installed in {directory}, and {usage_hint}")


def _install_codec(name: str, source: Path | None, revision: str | None) -> None:
    import soundfile

    from models_onnx.codecs.fetch import download_codec, install_codec

    if source is None:
        source = download_codec(name, revision)
        revision = source.name
    elif revision is None and source.resolve().parent.name == "snapshots":
        # Hugging Face's cache names each snapshot directory after its commit.
        revision = match[0] if (match := REVISION_PATTERN.fullmatch(source.resolve().name)) else ""
    print_stderr("building the ONNX graphs, and testing them with the demo clip")
    # Analog bundles depend on these exact samples, so input conditioning is bypassed.
    clip_path = Path(__file__).parents[1] / "demo/speech.flac"
    install_codec(name, source, soundfile.read(clip_path, dtype="float32")[0], revision or "")


def _print_skipped_install(reason: str, as_json: bool) -> None:
    from models_onnx.codecs import catalog

    default = catalog.get_default_codec_name()
    print_result(as_json, {"name": default}, f"{reason}, so {default} stays the default codec")


def _check_requirements(name: str) -> str | None:
    """Return why this machine cannot build or run the codec `name`, without downloading it."""
    from edge.doctor.codec import MAX_REAL_TIME_FACTOR
    from models_onnx.codecs import requirements
    from models_onnx.codecs.fetch import PUBLISHED_CODEC_SPECS

    if (megabytes := requirements.get_memory_megabytes()) < requirements.MIN_MEMORY_MEGABYTES:
        return (
            f"building {name} needs {requirements.MIN_MEMORY_MEGABYTES:,} MB of memory, "
            f"and this machine has {megabytes:,} MB"
        )
    seconds = requirements.estimate_encoding_seconds(PUBLISHED_CODEC_SPECS[name].sample_rate)
    if seconds > MAX_REAL_TIME_FACTOR:
        return (
            f"{name} would take about {seconds:.2f} s to encode a second, "
            f"over the limit of {MAX_REAL_TIME_FACTOR} s for a microphone"
        )
    return None


def _check_encoding_speed(name: str) -> str | None:
    """Return why the codec `name` cannot encode in real time on this machine, or None if it can."""
    from edge.doctor.codec import check_codec
    from edge.errors import LmicError

    try:
        check_codec(name)
    except LmicError as error:
        return str(error)
    return None


@models.command()
@click.argument("source", type=PATH_TYPE)
@click.option("-o", "--out", required=True, type=PATH_TYPE)
@click.option("--codec", "name", help="By default, dac-16khz once fetched and lite-2 until then.")
@kbps_option(help="The bit rate.  [default: the codec's highest]")
@channel_option
@track_option
@force_option
@json_option
def roundtrip(
    source: Path,
    out: Path,
    name: str | None,
    kbps: float | None,
    channel: int | None,
    track: int | None,
    force: bool,
    as_json: bool,
) -> None:
    """Encode and decode audio. Exact mode at the same bit rate plays the same samples."""
    from edge.audio.files import STANDARD_STREAM, read_audio, write_audio
    from models_onnx.codecs import catalog

    if as_json and out == STANDARD_STREAM:
        raise click.UsageError("--json and `-o -` both need standard output")
    codec = catalog.load_verified_codec(name)
    codec = codec.with_bit_rate(kbps or codec.info.kbps)
    sample_rate, sample_count = codec.info.sample_rate, 0
    audio = read_audio(source, sample_rate, channel, track=track)
    expected_samples = round((audio.duration_seconds or 0) * sample_rate)
    with (
        write_audio(out, sample_rate, force, expected_samples=expected_samples) as write,
        create_progress_bar("Coding", audio.duration_seconds, "s") as bar,
    ):
        for decoded in codec.roundtrip_audio(audio.iter_available_blocks()):
            write(decoded)
            sample_count += len(decoded)
            set_progress(bar, sample_count / sample_rate)
    if out != STANDARD_STREAM:
        result = {
            "codec": codec.info.name,
            "kbps": codec.info.kbps,
            "audio_seconds": sample_count / sample_rate,
            "output": str(out),
        }
        text = "wrote {output}: {audio_seconds:.2f} s through {codec} at {kbps:g} kbit/s"
        print_result(as_json, result, text.format(**result))
    for warning in audio.warnings:
        print_stderr(f"warning: {warning}")
    if error := audio.get_gap_error():
        raise error
