"""The `reconstruct` command."""

from pathlib import Path

import click

from edge.cli.common import (
    PATH_TYPE,
    force_option,
    json_option,
    make_key_option,
    passphrase_option,
    print_result,
)
from edge.cli.passphrases import open_key
from edge.cli.progress import create_progress_bar
from edge.storage.files import require_writable_path, write_atomically


@click.command()
@click.argument("captures", type=PATH_TYPE)
@make_key_option(required=True)
@click.option(
    "-o", "--out", type=PATH_TYPE, default="frames.npy", show_default=True, help="Output .npy file."
)
@click.option(
    "--no-prior", is_flag=True, help="Do not use the prior learned from the fitted frames."
)
@click.option("--model", "model_path", type=PATH_TYPE, help="A learned decoder from `train`.")
@force_option
@passphrase_option
@json_option
def reconstruct(
    captures: Path,
    key_path: Path,
    out: Path,
    no_prior: bool,
    model_path: Path | None,
    force: bool,
    passphrase_file: Path | None,
    as_json: bool,
) -> None:
    """Recover shown frames (0-255) from an .npz's `captured` array, an .npy or an .mkv.

    The key comes from `calibrate-psf --from-captures`.
    """
    from calibration.captures.reconstruction import FrameReconstructor
    from edge.captures.files import read_frames, write_npy_header
    from edge.captures.formats import detect_capture_format
    from edge.keys.captures import CaptureKey
    from models_onnx.learned.runtime import LearnedDecoder

    if no_prior and model_path:
        raise click.UsageError("--no-prior cannot be used with --model, which has its own prior")
    if out.suffix.lower() not in ("", ".npy"):
        raise click.BadParameter(
            f"{out} has the suffix {out.suffix}, but the output is a NumPy array; "
            f"use {out.with_suffix('.npy')}",
            param_hint="'-o' / '--out'",
        )
    detect_capture_format(captures)  # Reject an unsupported input before the passphrase prompt.
    require_writable_path(out, force)
    decoder = LearnedDecoder(model_path) if model_path else None
    key = CaptureKey.from_key(open_key(key_path, passphrase_file))
    reconstructor = FrameReconstructor(key, not no_prior, decoder)
    frame_count, unmatched_indices = 0, []
    with (
        write_atomically(out, force) as file,
        create_progress_bar("Reconstructing", None, "frames") as progress_bar,
    ):
        write_npy_header(file, (0, *reconstructor.shown_shape))
        for frame in reconstructor.reconstruct_frames(
            read_frames(captures, "captured", allow_color=True)
        ):
            file.write(frame.levels.tobytes())
            if not frame.is_matched:
                unmatched_indices.append(frame_count)
            frame_count += 1
            progress_bar.update()
        write_npy_header(file, (frame_count, *reconstructor.shown_shape))

    text = f"Wrote {frame_count} frames to {out}."
    if unmatched_indices:
        text += (
            f" {len(unmatched_indices)} do not match the key and are unreliable: "
            f"{unmatched_indices[:20]}"
        )
    summary = {
        "frames": frame_count,
        "unmatched": unmatched_indices,
        "prior": not no_prior,
        "model": model_path and str(model_path),
        "out": str(out),
    }
    print_result(as_json, summary, text)
