"""Playback refuses codes that the device did not sign, whatever the key's optics decode to."""

from dataclasses import replace
from pathlib import Path

import pytest

from edge import api
from edge.link.receivers import ExactReceiver
from tests.support.device import PASSPHRASE

GOLDEN = Path(__file__).parents[2] / "golden" / "v3"


@pytest.mark.parametrize("span", [{}, {"start": 0.2, "end": 0.6}])
def test_substituted_codes_are_refused(tmp_path, monkeypatch, span):
    decode_blocks = ExactReceiver.decode_blocks

    def decode_other_payloads(*arguments):
        return [
            [replace(r, payload=bytes([r.payload[0] ^ 1]) + r.payload[1:]) for r in results]
            for results in decode_blocks(*arguments)
        ]

    key = api.open_key(GOLDEN / "key.npz", PASSPHRASE)
    monkeypatch.setattr(ExactReceiver, "decode_blocks", decode_other_payloads)
    with pytest.raises(api.DamagedError, match="did not sign"):
        api.play(GOLDEN / "exact.lmic", key, tmp_path / "out.wav", partial=True, **span)
    assert not (tmp_path / "out.wav").exists()
