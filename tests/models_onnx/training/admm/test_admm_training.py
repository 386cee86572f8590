import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx import numpy_helper

from models_onnx.admm.runtime import GRAPH_DIRECTORY
from models_onnx.training.admm.network import BinaryPriorAdmm, GaussianPriorAdmm
from models_onnx.training.admm.train import ITERATION_COUNTS, main

pytestmark = pytest.mark.slow


def read_parameters(path):
    return {t.name: numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("prior", "network_class"), [("levels", BinaryPriorAdmm), ("latent", GaussianPriorAdmm)]
)
def test_training_updates_parameters_and_exports_packaged_shapes(prior, network_class, tmp_path):
    basis = np.linalg.qr(np.random.default_rng(0).standard_normal((1, 256, 256)))[0]
    eigenvalues = (20 * np.geomspace(1, 0.03, 256)[None, None]) ** 2
    np.savez(tmp_path / "system.npz", basis=np.float32(basis), eigenvalues=np.float32(eigenvalues))
    arguments = [prior, str(tmp_path / "system.npz"), "--steps", "3", "--out", str(tmp_path)]
    assert CliRunner().invoke(main, arguments, catch_exceptions=False).exit_code == 0
    trained, packaged = (
        read_parameters(path / f"{prior}.onnx") for path in (tmp_path, GRAPH_DIRECTORY)
    )
    for name, initial in network_class(ITERATION_COUNTS[prior]).named_parameters():
        assert trained[name].shape == packaged[name].shape
        assert np.abs(trained[name] - initial.detach().numpy()).max() > 0.01
