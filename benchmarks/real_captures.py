"""Score other decoders' frames on the pairs that `lmic-edge evaluate PAIRS` scores.

`python -m benchmarks.real_captures PAIRS [--published RECONSTRUCTIONS]`, both .npz files.
"""

from pathlib import Path

import click
import numpy as np

from benchmarks.rigs import TableRow, print_table
from edge.evaluation.dataset import find_capture_sets
from edge.evaluation.scoring import Reference, score_images

_EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command(help=__doc__)
@click.argument("pairs_path", metavar="PAIRS", type=_EXISTING_FILE)
@click.option(
    "--published", "published_path", type=_EXISTING_FILE, help="One array for each other method."
)
def main(pairs_path: Path, published_path: Path | None) -> None:
    [capture_set] = find_capture_sets(pairs_path)
    fitted, scored = capture_set.utterances
    reference = Reference(scored.name, scored.read_shown_frames())
    mean_frame = fitted.read_shown_frames().mean(axis=0)
    methods = {"the fitted frames' mean": np.broadcast_to(mean_frame, reference.levels.shape)}
    if published_path:
        with np.load(published_path) as published:
            methods |= {name: frames[scored.start_frame :] for name, frames in published.items()}
    rows: list[TableRow] = []
    for method, levels in methods.items():
        scores = score_images(reference, levels)
        psnr, ssim = (scores[name][0] / scores[name][1] for name in ("psnr", "ssim"))
        rows.append({"method": method, "PSNR, dB": f"{psnr:.2f}", "SSIM": f"{ssim:.3f}"})
    print_table(rows)


if __name__ == "__main__":
    main()
