"""The early exit of the exact receiver, compared with ADMM's full five iterations."""

from dataclasses import replace

import numpy as np
import pytest

from edge.bundle.reader import BundleReader
from edge.bundle.records import Exposure
from edge.link import receivers
from edge.link.exact import ExactLink
from edge.playback.decrypted_bundle import DecryptedBundle
from tests.support.device import load_speech
from tests.support.faults import record_samples

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def recording(device, tmp_path_factory):
    """A receiver, and the exposures of a recording of one second."""
    path = tmp_path_factory.mktemp("receiver") / "b.lmic"
    record_samples(device.create_recorder()[0], load_speech(1), path)
    with BundleReader(path) as reader:
        bundle = DecryptedBundle(reader, device.key)
        return bundle.receiver, [p for p in bundle.iter_payloads() if isinstance(p, Exposure)]


def decode_without_early_exit(receiver, exposures):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            ExactLink, "decode_early", lambda *arguments: ([None] * len(exposures), arguments[-1])
        )
        return receiver.decode_exposures(exposures)


def add_noise(exposures, noise_std, rng):
    noises = np.rint(rng.normal(0, noise_std, (len(exposures), *exposures[0].counts.shape)))
    return [
        replace(exposure, counts=exposure.counts + noise.astype(np.int32))
        for exposure, noise in zip(exposures, noises, strict=True)
    ]


def test_undisturbed_block_exits_early_with_the_same_result(recording, monkeypatch):
    expected = decode_without_early_exit(*recording)
    monkeypatch.setattr(receivers, "solve_admm", lambda *_, **__: pytest.fail("no early exit"))
    actual = recording[0].decode_exposures(recording[1])
    assert all(result.is_match for result in actual)
    assert [result.payload for result in actual] == [result.payload for result in expected]
    assert [r.fit_db for r in actual] == pytest.approx([r.fit_db for r in expected], abs=1)


def test_early_exit_changes_no_payload_or_match_at_any_noise_level(recording):
    receiver, exposures = recording
    rng, outcomes = np.random.default_rng(0), set()
    for noise_std in np.geomspace(0.25, 16, 13):
        noisy = add_noise(exposures, noise_std, rng)
        expected = [(r.payload, r.is_match) for r in decode_without_early_exit(receiver, noisy)]
        assert [(r.payload, r.is_match) for r in receiver.decode_exposures(noisy)] == expected
        outcomes |= {payload is None for payload, _ in expected}
    assert outcomes == {True, False}


def test_results_do_not_depend_on_the_other_blocks_of_a_batch(recording):
    receiver, exposures = recording
    blocks = [exposures[:1], [], add_noise(exposures[1:3], 4, np.random.default_rng(0)), exposures]
    assert receiver.decode_blocks(blocks) == [receiver.decode_exposures(b) for b in blocks]
