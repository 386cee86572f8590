import itertools

import pytest
import torch
from safetensors.torch import load_file

from models_onnx.training.common.loop import TrainingLoop

pytestmark = pytest.mark.slow


def test_loop_solves_linear_regression(tmp_path):
    torch.manual_seed(0)
    model, target = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8).requires_grad_(False)
    inputs, loop = torch.randn(64, 8), TrainingLoop(model, torch.device("cpu"))
    learning_rates, path = [], tmp_path / "weights.safetensors"

    def compute_losses():
        return {"mse": (model(inputs) - target(inputs)).square().mean()}

    def run_step():
        learning_rates.append(loop.learning_rate.item())
        return loop.update_parameters(compute_losses())

    # The clock advances by one second in each step.
    loop.run_schedule(run_step, compute_losses, 0.02, 1000, path, clock=itertools.count().__next__)
    assert [learning_rates[index] for index in (99, 199, 599, 999)] == pytest.approx(
        [0.01, 0.02, 0.01, 0]
    )
    checkpoint = {name: tensor.float() for name, tensor in load_file(path).items()}
    torch.testing.assert_close(checkpoint, dict(target.state_dict()), atol=0.01, rtol=0)
