"""Fuzz the excerpt verifier: python -m tests.fuzz.fuzz_excerpt -max_total_time=600

An input edits one layer of a valid excerpt. For the proof and its stream, the layers around the
edit are rebuilt with valid sizes, so that the edit reaches that layer's parser. Every edit must be
refused, by the independent verifier too.
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["edge.excerpt", "edge.bundle"]):
    from edge.errors import DamagedError
    from edge.excerpt.verify import verify_excerpt
    from tests import independent_excerpt_reader
    from tests.fuzz.mutation import mutate_bytes
    from tests.support.excerpts import build_excerpt, replace_proof_bytes

TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory()
EXCERPT_PATH = Path(TEMPORARY_DIRECTORY.name) / "quote.wav"
VALID_EXCERPTS = [
    build_excerpt(dropout_frames=[4, 5, 8]),
    build_excerpt(range(16, 17)),
    build_excerpt(normalized=True),
]
STREAM_SIZE_OFFSET, STREAM_OFFSET = 81, 85


def mutate_stream(provider, proof):
    end = STREAM_OFFSET + int.from_bytes(proof[STREAM_SIZE_OFFSET:STREAM_OFFSET])
    stream = mutate_bytes(provider, proof[STREAM_OFFSET:end])
    return proof[:STREAM_SIZE_OFFSET] + len(stream).to_bytes(4) + stream + proof[end:]


@atheris.instrument_func
def test_one_input(script):
    provider = atheris.FuzzedDataProvider(script)
    valid = provider.PickValueInList(VALID_EXCERPTS)
    layer = provider.PickValueInList(["header", "file", "proof", "stream"])
    if layer == "header":
        data = mutate_bytes(provider, valid[:44]) + valid[44:]
    elif layer == "file":
        data = mutate_bytes(provider, valid)
    else:
        mutate = mutate_bytes if layer == "proof" else mutate_stream
        data = replace_proof_bytes(valid, lambda proof: mutate(provider, proof))
    if data == valid:
        return
    EXCERPT_PATH.write_bytes(data)
    try:
        verify_excerpt(EXCERPT_PATH, None)
    except DamagedError as error:
        assert str(error).isprintable()
    else:
        raise AssertionError("an edited excerpt was accepted")
    assert independent_excerpt_reader.get_verdict(data) == "damaged"


if __name__ == "__main__":
    atheris.Setup([sys.argv[0], "-timeout=10", "-len_control=0", *sys.argv[1:]], test_one_input)
    atheris.Fuzz()
