"""Fuzz the sidecar reader: python -m tests.fuzz.fuzz_sidecar -max_total_time=600

An input edits either the file or its plaintext, which is then encrypted again so that the edit
reaches the parser. The package and the independent reader must agree, and accepted contents must
survive a search, an export and a rewrite.
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["edge.library"]):
    from edge.errors import DamagedError, InputError
    from edge.library.contents import SidecarContents
    from edge.library.search import SearchQuery
    from edge.library.sidecar import Sidecar
    from edge.library.subtitles import format_vtt
    from tests.independent_sidecar_reader import read_sidecar
    from tests.support.sidecars import describe_contents, encrypt_plaintext, pack_plaintext

TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory()
OWNER_SECRET, BUNDLE_ID = bytes(range(96)), bytes(range(16))
SIDECAR = Sidecar(Path(TEMPORARY_DIRECTORY.name) / "a.lmic", BUNDLE_ID, OWNER_SECRET)
PLAINTEXT = pack_plaintext()
VALID_FILE = encrypt_plaintext(PLAINTEXT, OWNER_SECRET, BUNDLE_ID)


def mutate_bytes(provider, data):
    for _ in range(provider.ConsumeIntInRange(1, 3)):
        offset = provider.ConsumeIntInRange(0, len(PLAINTEXT))
        inserted = provider.ConsumeBytes(provider.ConsumeIntInRange(1, 8))
        removed_size = provider.PickValueInList([len(inserted)] * 5 + [0, len(data)])
        data = data[:offset] + inserted + data[offset + removed_size :]
    return data


@atheris.instrument_func
def test_one_input(script):
    provider = atheris.FuzzedDataProvider(script)
    is_file_edit = provider.ConsumeIntInRange(0, 3) == 3
    if is_file_edit:
        data = mutate_bytes(provider, VALID_FILE)
    else:
        data = encrypt_plaintext(mutate_bytes(provider, PLAINTEXT), OWNER_SECRET, BUNDLE_ID)
    SIDECAR.path.write_bytes(data)
    expected = read_sidecar(data, OWNER_SECRET, BUNDLE_ID)
    try:
        contents = SIDECAR.read_contents()
    except (DamagedError, InputError) as error:
        assert expected == ("damaged" if isinstance(error, DamagedError) else "newer", None)
        return
    assert not is_file_edit or data == VALID_FILE
    assert expected == ("valid", describe_contents(contents))
    assert SidecarContents.from_bytes(contents.to_bytes()) == contents
    for match in SearchQuery("e").find_matches(contents):
        assert match.text[match.match_start : match.match_end]
    if contents.transcript:
        vtt = format_vtt(contents.transcript)
        assert vtt.count("-->") == vtt.count("\n\n") - 1


if __name__ == "__main__":
    atheris.Setup([sys.argv[0], "-timeout=10", "-len_control=0", *sys.argv[1:]], test_one_input)
    atheris.Fuzz()
