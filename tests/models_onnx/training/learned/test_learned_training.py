from types import SimpleNamespace

import numpy as np
import pytest
import torch

from edge.evaluation.image_metrics import compute_ssim
from models_onnx.admm.runtime import LatentPrior, solve_admm
from models_onnx.errors import ModelError
from models_onnx.learned.runtime import DecoderInfo, LearnedDecoder, build_graph_inputs
from models_onnx.training.learned.export import export_decoder, load_parameters
from models_onnx.training.learned.losses import compute_loss, compute_mean_ssim
from models_onnx.training.learned.network import LearnedAdmm

pytestmark = pytest.mark.slow

FRAME_COUNT, FRAME_SIZE, RANK = 4, 64, 120
CELL_COUNT = FRAME_COUNT * FRAME_SIZE


def make_problem(exposure_count):
    """Return a random data term, measurements and scrambled Gaussian prior."""
    rng = np.random.default_rng(exposure_count)
    basis = np.linalg.qr(rng.normal(size=(1, CELL_COUNT, RANK)))[0].astype(np.float32)
    eigenvalues = np.geomspace(1, 500, RANK, dtype=np.float32)[None, None]
    response = np.eye(RANK + 9, RANK, dtype=np.float32) * np.sqrt(eigenvalues)
    frame_shape = exposure_count, FRAME_COUNT, FRAME_SIZE
    prior = LatentPrior(
        np.stack([rng.permutation(CELL_COUNT) for _ in range(exposure_count)]),
        rng.choice([-1.0, 1.0], (exposure_count, CELL_COUNT)),
        rng.normal(0, 0.1, frame_shape),
        np.linalg.qr(rng.normal(size=(FRAME_SIZE, FRAME_SIZE)))[0],
        np.broadcast_to(np.geomspace(0.02, 0.3, FRAME_SIZE), frame_shape),
    )
    cells = rng.normal(0, 0.3, (1, exposure_count, CELL_COUNT))
    measurements = cells @ basis @ response[0].T + rng.normal(size=(1, exposure_count, RANK + 9))
    data_term = SimpleNamespace(basis=basis, eigenvalues=eigenvalues, response=response)
    return data_term, measurements.astype(np.float32), prior


def run_network(network, problem, initial_cells=None):
    inputs = build_graph_inputs(*problem, initial_cells)
    with torch.no_grad():
        return [output.numpy() for output in network(*map(torch.tensor, inputs.values()))]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A network with random parameters, and its decoder."""
    torch.manual_seed(0)
    network = LearnedAdmm(FRAME_COUNT, FRAME_SIZE)
    for tensor in network.state_dict().values():
        tensor += 0.05 * torch.randn_like(tensor)
    path = tmp_path_factory.mktemp("learned") / "model.onnx"
    path.write_bytes(export_decoder(network, DecoderInfo("rig", "lite", FRAME_COUNT, FRAME_SIZE)))
    return network, LearnedDecoder(path)


def test_untrained_network_matches_packaged_admm():
    problem = make_problem(3)
    expected = solve_admm(*problem)[0]
    cells = run_network(LearnedAdmm(FRAME_COUNT, FRAME_SIZE), problem)[0]
    assert np.linalg.norm(cells - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.parametrize("exposure_count", [1, 5])
def test_onnx_graph_matches_network(exported, exposure_count):
    network, decoder = exported
    problem = make_problem(exposure_count)
    initial_cells = np.full((exposure_count, CELL_COUNT), 0.1)
    outputs = decoder.solve(*problem, initial_cells)
    for output, expected in zip(outputs, run_network(network, problem, initial_cells), strict=True):
        np.testing.assert_allclose(output, expected, atol=1e-3)


def test_parameters_round_trip_through_onnx(exported):
    network, decoder = exported
    loaded = LearnedAdmm(FRAME_COUNT, FRAME_SIZE)
    load_parameters(loaded, decoder)
    torch.testing.assert_close(loaded.state_dict(), network.state_dict(), rtol=0, atol=0)
    with pytest.raises(ModelError, match="do not fit"):
        load_parameters(LearnedAdmm(FRAME_COUNT, 2 * FRAME_SIZE), decoder)


def test_decoder_rejects_other_problem(exported):
    with pytest.raises(ModelError, match="4 lite frames, not for captures of 64 cells"):
        exported[1].get_frame_prior(FRAME_SIZE)
    data_term, measurements, prior = make_problem(1)
    prior = LatentPrior(**vars(prior) | {"mean": prior.mean.reshape(1, 1, -1)})
    with pytest.raises(ModelError, match="1 frames of 256 values"):
        exported[1].solve(data_term, measurements, prior)


@pytest.mark.parametrize("shape", [(16, 16), (32, 20)])
def test_differentiable_ssim_matches_metric(shape):
    rng = np.random.default_rng(0)
    expected = rng.random(shape, np.float32)
    estimated = 0.7 * expected + 0.2 * rng.random(shape, np.float32)
    ssim = compute_mean_ssim(torch.tensor(estimated), torch.tensor(expected))
    assert ssim == pytest.approx(compute_ssim(255 * estimated, 255 * expected), abs=1e-4)


def test_loss_is_zero_for_equal_frames_and_independent_of_scale():
    first, second = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    loss = compute_loss(first, second).item()
    assert loss > 1
    assert compute_loss(9 * first, 9 * second).item() == pytest.approx(loss, rel=1e-4)
    assert compute_loss(first, first).item() == pytest.approx(0, abs=1e-5)
