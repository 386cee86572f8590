"""Fuzz the bundle reader: `python -m tests.fuzz.fuzz_bundle -max_total_time=600`.

An input is a list of edits to a valid bundle, so that it gets past signatures and checksums.
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["edge"]):
    from edge.bundle import framing, parity, scan
    from edge.bundle.crypto import compute_sha256
    from edge.bundle.reader import BundleReader
    from edge.errors import LmicError
    from tests.support import containers

PAYLOADS = [b"metadata", b"", b"x" * 300, b"y" * 100]
TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory()
BUNDLE_PATH = Path(TEMPORARY_DIRECTORY.name) / "fuzz.lmic"
# Short spans, so that a small bundle has a parity block between its records.
parity.SPAN_BYTES = 600
# A short tail, so that `verify_ends` does not scan the whole of a small bundle.
scan._TAIL_BYTES = 12_500
SAMPLES = [
    [containers.write_sample_bundle(BUNDLE_PATH, PAYLOADS, version=version) for _ in range(2)]
    for version in (1, 2, 3)
]


def forge_header(provider, header):
    """Return `header` with edited fields, signed again. The edit may make a field invalid."""
    fields = header.prefix + header.wrapped_key + header.key_commitment
    offset = provider.ConsumeIntInRange(
        0, provider.PickValueInList([len(header.prefix), len(fields)])
    )
    fields = containers.overwrite_bytes(
        fields, offset, provider.ConsumeBytes(provider.ConsumeIntInRange(1, 32))
    )
    digest = compute_sha256(b"lmic/1 header", fields)
    return header._replace(
        bundle_id=fields[10:26],
        prefix=fields[: len(header.prefix)],
        wrapped_key=fields[len(header.prefix) : -32],
        key_commitment=fields[-32:],
        digest=digest,
        signature=containers.SIGNER.sign_message(b"lmic/1 sig" + digest),
    )


def forge_record(provider, sample):
    """Return a validly signed record with an arbitrary index, flag and commitment."""
    index = provider.ConsumeUInt(provider.PickValueInList([0, 1, 4]))
    is_final = provider.ConsumeBool()
    template_index = provider.ConsumeIntInRange(0, len(PAYLOADS))
    previous_hash = [*sample.records, sample.final_record.lstrip(b"\0")][template_index][13:45]
    ciphertext = containers.extract_ciphertexts(sample)[template_index]
    ciphertext += provider.ConsumeBytes(provider.ConsumeIntInRange(0, 3))
    header, commitment = containers.parse_header(sample), provider.ConsumeBytes(32).ljust(32, b"\0")
    return framing.pack_record(
        header, containers.SIGNER, index, is_final, previous_hash, ciphertext, commitment
    )[0]


def check_seek(provider, bundle, has_signing_key):
    """Check that a consecutive read skips no record, and that each record's proof is valid."""
    report = bundle.verify_ends(containers.SIGNER.public_key)
    if bundle.verify_signatures(containers.SIGNER.public_key).verdict == "complete":
        assert (report.verdict, report.has_all_records) == ("complete", True)
    start_offset = provider.ConsumeIntInRange(0, report.size_bytes)
    records = containers.decrypt_bundle(bundle).iter_records(start_offset, require_consecutive=True)
    previous_index = None
    for record in records:
        index, payload, proof = record.record_index, record.payload, record.proof
        assert payload == PAYLOADS[index] and previous_index in (None, index - 1)
        previous_index = index
        if bundle.header.version >= 3:
            assert proof.is_signed_by(bundle.header.signer, bundle.header.digest)
            assert has_signing_key or proof.commitment == compute_sha256(payload)


def forge_parity_block(provider, header, preceding_bytes):
    """Return a parity block for other bytes, or a header for any span. Neither needs a key."""
    if provider.ConsumeBool():
        return parity._pack_block_header(
            header, provider.ConsumeIntInRange(0, 2), provider.ConsumeUInt(2)
        )
    span = preceding_bytes[-provider.ConsumeIntInRange(1, 9000) :] or b"a"
    return parity.pack_span_trailer(
        header, containers.overwrite_bytes(span, 0, provider.ConsumeBytes(9)), is_final=False
    )


def check_sector_repair(provider, sample):
    offset = provider.ConsumeIntInRange(0, len(sample.data) - 1)
    replacement = (provider.ConsumeBytes(4096) or b"\0") * 4096
    BUNDLE_PATH.write_bytes(
        data := containers.overwrite_bytes(sample.data, offset, replacement[:4096])
    )
    verdict = "complete" if data == sample.data else "damaged"
    assert containers.read_bundle(BUNDLE_PATH) == (
        verdict,
        list(enumerate(PAYLOADS)),
    ) and containers.is_intact_bundle(BUNDLE_PATH)


@atheris.instrument_func
def test_one_input(script):
    provider = atheris.FuzzedDataProvider(script)
    if provider.ConsumeIntInRange(0, 7) == 7:
        check_sector_repair(provider, provider.PickValueInList(SAMPLES[1:])[0])
        return
    sample, other_sample = provider.PickValueInList(SAMPLES)
    header = containers.parse_header(sample)
    pieces = [sample.header_block, *sample.records, sample.final_record]
    has_signing_key = provider.ConsumeBool()
    for _ in range(8):
        if not provider.remaining_bytes():
            break
        piece_index = provider.ConsumeIntInRange(0, len(pieces) - 1)
        piece = pieces[piece_index]
        edit_type = provider.ConsumeIntInRange(0, 7 if has_signing_key else 5)
        offset, size = provider.ConsumeIntInRange(0, len(piece)), provider.ConsumeIntInRange(0, 255)
        if edit_type == 0:
            pieces[piece_index] = (
                piece[:offset] + provider.ConsumeBytes(size) + piece[offset + size :]
            )
        elif edit_type == 1:
            pieces[piece_index] = piece[:offset]
        elif edit_type == 2:
            pieces.insert(
                piece_index + 1,
                provider.PickValueInList(
                    [*pieces, *other_sample.records, other_sample.final_record]
                ),
            )
        elif edit_type == 3:
            del pieces[piece_index + 1 :]
        elif edit_type == 4:
            pieces[piece_index] = (
                containers.flip_bit(piece, offset % len(piece), size % 8) if piece else piece
            )
        elif edit_type == 5:
            pieces.insert(
                piece_index + 1,
                forge_parity_block(provider, header, b"".join(pieces[: piece_index + 1])),
            )
        elif edit_type == 6:
            pieces[piece_index] = forge_record(provider, sample)
        else:
            ciphertexts = containers.extract_ciphertexts(sample)[:2]
            pieces = [
                containers.build_signed_bundle(forge_header(provider, header), ciphertexts).data
            ]
    BUNDLE_PATH.write_bytes(data := b"".join(pieces))

    records = []
    try:
        with BundleReader(BUNDLE_PATH) as bundle:
            report = bundle.verify_signatures(containers.SIGNER.public_key)
            assert has_signing_key or (report.verdict == "complete") == (data == sample.data)
            records.extend(containers.iter_indexed_records(bundle))
            assert has_signing_key or not report.has_all_records or len(records) == len(PAYLOADS)
            later_payloads = containers.decrypt_bundle(bundle).iter_payloads(
                provider.ConsumeIntInRange(0, len(data))
            )
            assert all(payload in PAYLOADS for _, payload in later_payloads)
            check_seek(provider, bundle, has_signing_key)
    except LmicError:
        assert data != sample.data
    assert all(payload == PAYLOADS[index] for index, payload in records)
    assert records == sorted(set(records))


if __name__ == "__main__":
    atheris.Setup([sys.argv[0], "-timeout=10", "-len_control=0", *sys.argv[1:]], test_one_input)
    atheris.Fuzz()
