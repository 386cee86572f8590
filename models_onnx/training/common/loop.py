"""The optimizers, learning-rate schedule and checkpoints of a time-limited training run."""

import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from models_onnx.training.common.muon import Muon

WARMUP_STEPS = 200
# The learning rate decays linearly to zero over this final fraction of the training time.
DECAY_FRACTION = 0.8
REPORT_COUNT = 20


class TrainingLoop:
    """Trains `model` with Muon for its weight matrices and AdamW for its other parameters."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.model, self.learning_rate = model, torch.zeros((), device=device)
        parameters = dict(model.named_parameters())
        matrices = [parameters.pop(name) for name in list(parameters) if name.endswith("weight")]
        self.muon = Muon(matrices, self.learning_rate, weight_decay=0.05)
        self.adam = torch.optim.AdamW(
            parameters.values(),
            self.learning_rate,
            (0.9, 0.98),
            weight_decay=0,
            fused=True,
            capturable=device.type == "cuda",
        )

    def update_parameters(self, terms: dict[str, Tensor]) -> Tensor:
        """Take one optimizer step on the sum of the loss `terms`, and return that sum."""
        loss = torch.stack(list(terms.values())).sum()
        self.model.zero_grad()
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 2.0)
        self.muon.step()
        self.adam.step()
        return loss.detach()

    def run_schedule(
        self,
        run_step: Callable[[], Tensor],
        validate_model: Callable[[], dict[str, Tensor]],
        peak_learning_rate: float,
        seconds: float,
        output_path: Path,
        checkpoint_path: Path | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Call `run_step` for `seconds`, with a linear warmup and then a linear decay to zero.

        Training starts from the weights at `checkpoint_path`, if given. At regular intervals it
        prints the losses from `validate_model`, and saves the weights to `output_path` as float16.
        """

        def report_and_save() -> None:
            terms = " ".join(f"{name} {value:.4f}" for name, value in validate_model().items())
            print(f"step {step_count}, held out: {terms}", flush=True)
            save_file(
                {k: tensor.half().cpu() for k, tensor in self.model.state_dict().items()},
                output_path,
            )

        if checkpoint_path:
            self.model.load_state_dict(load_file(checkpoint_path))
        step_count = report_count = 0
        report_and_save()
        start_time = clock()
        while report_count < REPORT_COUNT:
            progress = min(1, (clock() - start_time) / seconds)
            step_count += 1
            scale = min(step_count / WARMUP_STEPS, 1, (1 - progress) / DECAY_FRACTION)
            self.learning_rate.fill_(peak_learning_rate * scale)
            # This waits for the accelerator, so that the clock measures completed work.
            run_step().item()
            if progress * REPORT_COUNT >= report_count + 1:
                report_count = int(progress * REPORT_COUNT)
                report_and_save()
