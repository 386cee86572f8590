from types import SimpleNamespace

import numpy as np
import pytest

from calibration.signals.patterns import Grid
from calibration.signals.settings import LinkSettings, get_reed_solomon_layout
from edge.link.exact import ExactLink
from edge.link.payload import CodePacking, encode_parity_payloads, recover_erased_payloads
from edge.link.scrambler import Scrambler

UNUSED_ACQUISITION = SimpleNamespace()


def make_random_link(rng, version=2):
    grid = Grid(int(rng.integers(15, 45)), int(rng.integers(15, 45)), 0, 0, 9, 9)
    code = {"checks": 0, "parity_bytes": 16} if version == 1 else {"checks": grid.cells // 4 * 4}
    settings = LinkSettings(grid, UNUSED_ACQUISITION, UNUSED_ACQUISITION, (), **code)
    return ExactLink(settings), Scrambler(rng.bytes(32)), settings


def get_cell_values(picture):
    return picture.levels.ravel() / 127.5 - 1


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_burst_is_corrected_and_excess_errors_are_detected(seed, version):
    rng = np.random.default_rng(seed)
    link, scrambler, settings = make_random_link(rng, version)
    payload = rng.bytes(settings.payload_bytes)
    cells = get_cell_values(link.encode_payload(scrambler, seed, payload))
    # A burst as long as all the codewords together can correct, or a fiftieth of the screen.
    burst_length = (
        8 * 8 * get_reed_solomon_layout(settings.grid)[1] if version == 1 else len(cells) // 50
    )
    start = 8 * rng.integers((len(cells) - burst_length) // 8)
    cells[start : start + burst_length] *= -1
    assert link.decode_payloads(scrambler, [seed, seed + 1], np.stack([cells] * 2)) == [
        payload,
        None,
    ]
    error_rates = np.array([[0.02], [0.05], [0.2], [0.5]])
    corrupted = np.where(rng.random((4, len(cells))) < error_rates, -cells, cells)
    assert set(link.decode_payloads(scrambler, [seed] * 4, corrupted)) <= {payload, None}


@pytest.mark.parametrize("seed", range(4))
def test_soft_decoding_outperforms_hard_decisions(seed):
    rng = np.random.default_rng(seed)
    link, scrambler, settings = make_random_link(rng)
    payload = rng.bytes(settings.payload_bytes)
    cells = get_cell_values(link.encode_payload(scrambler, 0, payload))
    # A fifth of the cells are close to erased.
    soft = np.where(rng.random(len(cells)) < 0.2, rng.normal(0, 0.01, len(cells)), cells)
    assert link.decode_payloads(scrambler, [0, 0], np.stack([soft, np.sign(soft)])) == [
        payload,
        None,
    ]


def test_scrambled_silence_is_uncorrelated():
    link, scrambler, _ = make_random_link(np.random.default_rng(0))
    displayed_cells = np.array(
        [get_cell_values(link.encode_payload(scrambler, number, b"")) for number in range(200)]
    )
    assert np.abs(displayed_cells.mean(axis=0)).max() < 5 / np.sqrt(200)
    assert np.abs(np.corrcoef(displayed_cells) - np.eye(200)).max() < 5 / np.sqrt(
        displayed_cells.shape[1]
    )


@pytest.mark.parametrize("count", [1, 2, 7, 16])
def test_parity_recovers_any_two_erasures(count):
    rng = np.random.default_rng(count)
    payloads = [rng.bytes(12) for _ in range(count)]
    block = payloads + encode_parity_payloads(payloads, 12)
    for first in range(len(block)):
        for second in range(first + 1):
            damaged = [
                None if index in (first, second) else payload for index, payload in enumerate(block)
            ]
            assert recover_erased_payloads(damaged, 12) == payloads
    assert (
        recover_erased_payloads([None] * 3 + block[3:], 12) == ([None] * 3 + payloads[3:])[:count]
    )


def test_codes_pack_most_significant_bit_first():
    packing = CodePacking(codebook_count=2, code_bits=10)
    assert packing.pack_codes(np.array([[1023, 1]])) == bytes([0xFF, 0xC0, 0x10])
    codes = np.random.default_rng(0).integers(0, 1024, (7, 2))
    assert np.array_equal(packing.unpack_codes(packing.pack_codes(codes) + b"\xff", 7), codes)
