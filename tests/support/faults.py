"""Fault injection into a rig, and into bundles that are signed again with the device's key."""

import itertools
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

from edge.bundle import records
from edge.bundle.crypto import RecipientKey
from edge.bundle.reader import BundleReader
from edge.bundle.writer import BundleWriter
from edge.device.state import StateDirectory
from edge.record.validation import ExposureValidator


def wrap_camera_frames(rig, transform_frame):
    """Return `rig` with a camera that delivers `transform_frame(index, frame)`."""
    frame_counter, real_camera = itertools.count(), rig.camera
    camera = SimpleNamespace(
        shape=real_camera.shape,
        readout_seconds=real_camera.readout_seconds,
        start=real_camera.start,
        next_frame=lambda after: transform_frame(
            next(frame_counter), real_camera.next_frame(after)
        ),
    )
    return replace(rig, camera=camera)


def corrupt_frame(frame):
    """Flip the image, which makes it unreadable and keeps its brightness."""
    return replace(frame, image=frame.image[:, ::-1, ::-1])


def make_frame_corrupter(frame_indices):
    return lambda rig: wrap_camera_frames(
        rig, lambda index, frame: corrupt_frame(frame) if index in frame_indices else frame
    )


def disable_validation(recorder):
    """Make `recorder` accept every exposure, as a forger's recorder would."""
    validator = ExposureValidator(None, recorder.mode, recorder.rig.camera.shape)
    recorder.validator = lambda *arguments: replace(validator(*arguments), fault=None)
    recorder.compensator = None
    return recorder


def record_samples(recorder, samples, path):
    return recorder.store_bundle(recorder.start_encoding([samples], is_live=False), path)


def read_payloads(path, key):
    with BundleReader(path) as bundle:
        decryptor = bundle.create_decryptor(
            bundle.unwrap_file_key(RecipientKey.from_bytes(key.recipient))
        )
        return [records.decode_payload(record) for _, record in decryptor.iter_payloads()]


def rewrite_bundle(device, path, transform_payloads, output_directory):
    """Write a signed copy that holds `transform_payloads(payloads)`. Bytes are written as is."""
    state_directory = StateDirectory(device.state_directory)
    copy_path = output_directory / "rewritten.lmic"
    file_key = read_file_key(path, device.key)
    with BundleReader(path) as bundle:
        header = bundle.header
    # The file key and the header's prefix determine the scrambler, so the exposures stay readable.
    with mock.patch("os.urandom", {32: file_key, 16: header.bundle_id}.get):
        writer = BundleWriter(
            copy_path,
            state_directory.load_checked_signing_key(),
            state_directory.load_enrollment().recipient_public_key,
            header.simulated,
            header.source,
            header.sequence_number,
        )
    with writer:
        for payload in transform_payloads(read_payloads(path, device.key)):
            writer.append_record(
                payload if isinstance(payload, bytes) else records.encode_payload(payload)
            )
    return copy_path


def read_file_key(path, key):
    with BundleReader(path) as bundle:
        return bundle.unwrap_file_key(RecipientKey.from_bytes(key.recipient))
