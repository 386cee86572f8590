"""Tests that decoding a time span gives exactly that slice of the full audio."""

import numpy as np
import pytest

from edge import api
from edge.audio.timeline import Gap
from tests.support.device import load_speech
from tests.support.faults import disable_validation, make_frame_corrupter
from tests.support.playback import decode_bundle


@pytest.fixture(scope="module")
def bundle(device, tmp_path_factory):
    """Five blocks, with a lost span in the second and a dropout across the third and fourth."""
    recorder = disable_validation(
        device.create_recorder(wrap_rig=make_frame_corrupter({20, 21, 22}))[0]
    )
    audio = [load_speech(19), Gap(0, 16000, np.zeros(9 * 16000, np.float32)), load_speech(8.013)]
    path = tmp_path_factory.mktemp("spans") / "b.lmic"
    return recorder.store_bundle(recorder.start_encoding(audio, is_live=False), path).path


def test_span_equals_slice_of_full_audio(device, bundle):
    full_audio, findings = decode_bundle(bundle, device.key)
    [(lost_start, lost_end)] = findings.lost
    spans = [(0, 1), (35, 99), (lost_start - 0.3, lost_start + 0.1), (lost_end - 0.1, 12), (26, 30)]
    spans += np.sort(np.random.default_rng(0).uniform((0, 28), (19, 36), (4, 2))).tolist()
    for start, end in spans:
        span_audio, span_findings = decode_bundle(bundle, device.key, span=(start, end))
        np.testing.assert_array_equal(
            span_audio, full_audio[round(start * 16000) : round(end * 16000)]
        )
        assert span_findings.audio_seconds == len(span_audio) / 16000
    assert decode_bundle(bundle, device.key, span=(26, 30))[1].gaps == [(26, 28)]
    assert decode_bundle(bundle, device.key, span=(30, 33))[1].get_error() is None


def test_start_past_end_is_refused(device, bundle):
    with pytest.raises(api.InputError, match="ends before 400 s"):
        decode_bundle(bundle, device.key, span=(400, 500))
