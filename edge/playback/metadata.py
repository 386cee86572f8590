"""The metadata that `info` reports. Without a key, neither NumPy nor a model is loaded."""

from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from edge.bundle.crypto import compute_fingerprint
from edge.bundle.reader import BundleReader

if TYPE_CHECKING:
    from edge.keys.device_key import DeviceKey

# Counting decrypts every record, which would take many times longer than the rest of `info`.
MAX_COUNTED_RECORDS = 500


def read_header_metadata(bundle: BundleReader) -> dict[str, Any]:
    header, report = bundle.header, bundle.verify_signatures(None)
    return {
        "bundle": str(bundle.path),
        "verdict": report.verdict,
        "format_version": header.version,
        "id": header.bundle_id.hex(),
        "device": compute_fingerprint(header.signer),
        "key": header.recipient_fingerprint,
        "simulated": header.simulated,
        "source": header.source,
        "sequence_number": header.sequence_number or None,
        "records": report.record_count,
        "bytes": report.size_bytes,
    }


def read_encrypted_metadata(
    bundle: BundleReader, key: "DeviceKey", count_records: bool
) -> dict[str, Any]:
    """Return the metadata in the first and last records.

    With `count_records`, add the numbers of exposures, fallback records and dropouts. They are None
    for a bundle of more than `MAX_COUNTED_RECORDS` records.
    """
    from edge.bundle.records import Dropout, Exposure, FallbackRecord
    from edge.playback.blocks import compute_duration_seconds, read_last_block
    from edge.playback.decrypted_bundle import DecryptedBundle

    decrypted = DecryptedBundle(bundle, key, partial=True)
    last_block = read_last_block(decrypted)
    stream_info = decrypted.stream_info
    frame_bits = stream_info.codebooks * stream_info.code_bits
    metadata = asdict(stream_info) | {
        "kbps": round(frame_bits * stream_info.sample_rate / stream_info.hop / 1000, 3),
        "audio_seconds": compute_duration_seconds(decrypted, last_block),
    }
    if last_block.trailer:
        metadata["optical_seconds"] = round(last_block.trailer.optical_seconds, 3)
        metadata["recorder_faults"] = last_block.trailer.faults or "none"
    if count_records and decrypted.report.record_count > MAX_COUNTED_RECORDS:
        metadata |= dict.fromkeys(["exposures", "rescue_records", "gaps"])
    elif count_records:
        type_counts, dropouts = Counter[type](), set()
        for payload in decrypted.iter_payloads():
            type_counts[type(payload)] += 1
            if isinstance(payload, Dropout):
                dropouts.add(payload)
        metadata |= {
            "exposures": type_counts[Exposure],
            "rescue_records": type_counts[FallbackRecord],
            "gaps": len(dropouts),
        }
    return metadata
