"""Compare analog STOI with its prediction: `python -m benchmarks.intelligibility CORPUS`."""

import itertools
from pathlib import Path

import click

from benchmarks.rigs import (
    TableRow,
    concatenate_corpus,
    open_cached_device,
    print_table,
    recover_codes,
)
from edge.audit.metrics.speech import compute_stoi
from edge.link.intelligibility import estimate_mode_count, get_intelligibility_warning
from models_onnx.codecs import catalog

_CODEC_NAMES = ("lite", "lite-2")


@click.command(help=__doc__)
@click.argument("corpus", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--field", "field_seeds", type=int, multiple=True, required=True, help="A rig's seed."
)
@click.option("--group", "groups", type=int, multiple=True, default=(2, 3, 4), show_default=True)
@click.option("--seconds", default=3.0, show_default=True, help="Speech in each recording.")
@click.option(
    "--cache",
    "cache_directory",
    type=click.Path(path_type=Path),
    help="Directory for calibrations.",
)
def main(
    corpus: Path,
    field_seeds: tuple[int, ...],
    groups: tuple[int, ...],
    seconds: float,
    cache_directory: Path | None,
) -> None:
    speech = concatenate_corpus(corpus, seconds)
    rows: list[TableRow] = []
    for seed in field_seeds:
        with open_cached_device(seed, field=True, cache_directory=cache_directory) as device:
            for name, group in itertools.product(_CODEC_NAMES, groups):
                codec = catalog.load_codec(name)
                recorder = device.create_recorder("analog", group, codec=codec)
                result = device.record_audio(recorder, speech)
                with device.open_decrypted_bundle(result) as bundle:
                    codes = recover_codes(bundle)
                decoded = codec.create_decoder().process_all(codes)[: len(speech)]
                mode_count = estimate_mode_count(recorder.mode.settings)
                rows.append(
                    {
                        "field rig": seed,
                        "codec": name,
                        "group": group,
                        "modes per frame": round(mode_count / group**2),
                        "warned": bool(get_intelligibility_warning(recorder.mode, codec)),
                        "STOI": f"{compute_stoi(speech, decoded):.3f}",
                        "rescued seconds": f"{result.rescued_seconds:.2f}",
                    }
                )
    print_table(rows)


if __name__ == "__main__":
    main()
