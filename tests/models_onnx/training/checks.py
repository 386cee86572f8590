"""Assertions that fail if an optimizer does not train its model."""

import torch


def assert_all_parameters_changed(initial_model, checkpoint):
    """Assert that every parameter in the float16 `checkpoint` differs from its initial value."""
    unchanged_names = [
        name
        for name, parameter in initial_model.named_parameters()
        if torch.equal(parameter.detach().half(), checkpoint[name])
    ]
    assert not unchanged_names


def assert_loss_decreases(loop, compute_losses):
    """Assert that six steps of `loop` on one fixed batch reduce the loss by at least 5%."""
    loop.learning_rate.fill_(2e-3)
    losses = [loop.update_parameters(compute_losses()).item() for _ in range(7)]
    assert losses[-1] < 0.95 * losses[0]
