"""Train and export one graph: `python -m models_onnx.training.admm.train levels|latent FILE...`.

Each file is an .npz with the `basis` and `eigenvalues` of a calibrated system, as written by
`python -m benchmarks.admm --save-systems`. Every step draws new cells and noise.
"""

from pathlib import Path

import click
import numpy as np
import onnx
import torch
from torch import Tensor
from tqdm import trange

from models_onnx.admm.runtime import GRAPH_DIRECTORY, LatentPrior
from models_onnx.checksums import write_manifest
from models_onnx.training.admm.network import (
    BinaryPriorAdmm,
    FirstIteration,
    FitScore,
    GaussianPriorAdmm,
)

ITERATION_COUNTS = {"levels": 5, "latent": 12}
_LATENT_SIZE, _PRIOR_RANK = 256, 96


def _simulate_measurements(
    cells: Tensor, basis: Tensor, eigenvalues: Tensor, noise_std: float
) -> Tensor:
    """Return V^T A^T y for y = A x + n, where x is `cells` and n is white Gaussian noise."""
    noiseless = eigenvalues * (cells @ basis)
    return noiseless + noise_std * eigenvalues.sqrt() * torch.randn_like(noiseless)


def _compute_binary_loss(network: BinaryPriorAdmm, basis: Tensor, eigenvalues: Tensor) -> Tensor:
    """Return the log of the mean cross-entropy of the LLRs, for random binary cells."""
    # Scaling the eigenvalues simulates other light levels, and so links of other rates.
    eigenvalues = eigenvalues * float(2 ** np.random.uniform(-2, 0.5))
    cells = torch.randint(2, (len(basis), 8, basis.shape[1])) * 2.0 - 1
    # A standard deviation of 1 is the maximum noise that a link is designed for.
    projected = _simulate_measurements(
        cells, basis, eigenvalues, float(np.random.uniform(0.8, 1.2))
    )
    # The LDPC decoder needs calibrated LLRs as well as correct signs, hence cross-entropy.
    cross_entropy = torch.nn.functional.softplus(
        -2 * cells * network.compute_half_llr(projected, basis, eigenvalues)
    )
    return (cross_entropy.mean() + 0.03).log()


def _draw_prior(exposure_count: int, cell_count: int) -> tuple[LatentPrior, Tensor]:
    """Return a random prior with a codec-like power-law spectrum, and cells drawn from it."""
    rng = np.random.default_rng(np.random.randint(2**31))
    frame_count = cell_count // _LATENT_SIZE
    variances = np.arange(1, _PRIOR_RANK + 1) ** -rng.uniform(0.3, 1.5)
    variances *= 0.12 * _LATENT_SIZE / variances.sum()
    prior = LatentPrior(
        np.argsort(rng.random((exposure_count, cell_count)), axis=1),
        rng.choice([-1.0, 1.0], (exposure_count, cell_count)),
        np.zeros((exposure_count, frame_count, _LATENT_SIZE)),
        np.linalg.qr(rng.standard_normal((_LATENT_SIZE, _PRIOR_RANK)))[0],
        variances * rng.uniform(0.5, 2, (exposure_count, frame_count, 1)),
    )
    values = rng.normal(0, np.sqrt(prior.variances)) @ prior.directions.T
    cells = prior.signs * np.take_along_axis(
        values.reshape(exposure_count, -1), prior.value_indices, 1
    )
    return prior, torch.tensor(cells[None], dtype=torch.float32)


def _compute_latent_loss(network: GaussianPriorAdmm, basis: Tensor, eigenvalues: Tensor) -> Tensor:
    """Return the log of the mean squared error, for cells drawn from a random prior."""
    prior, cells = _draw_prior(4, basis.shape[1])
    inputs = map(torch.from_numpy, prior.build_graph_inputs(eigenvalues.numpy()).values())
    projected = _simulate_measurements(cells, basis, eigenvalues, 1.0)
    return (
        (network.estimate_cells(projected, basis, eigenvalues, *inputs) - cells)
        .square()
        .mean()
        .log()
    )


def export_network(network: BinaryPriorAdmm | GaussianPriorAdmm, path: Path) -> None:
    """Export `network` to `path`. A binary prior's early exit is written to the same directory."""
    cell_count = 2 * _LATENT_SIZE
    measurements = {"measurements": torch.ones(1, 3, 5)}
    spectrum = {"basis": torch.ones(1, cell_count, 4), "eigenvalues": torch.ones(1, 1, 4)}
    example = measurements | {"response": torch.ones(1, 5, 4)} | spectrum
    if isinstance(network, GaussianPriorAdmm):
        inputs = _draw_prior(3, cell_count)[0].build_graph_inputs(np.ones(4))
        example |= {name: torch.from_numpy(value) for name, value in inputs.items()}
    else:
        first_path, fit_path = path.with_name("first.onnx"), path.with_name("fit.onnx")
        export_graph(FirstIteration(network), example, ["cells", "projected"], first_path)
        fit_example = measurements | {"projected": torch.ones(1, 3, 4)} | spectrum
        fit_example["cells"] = torch.ones(1, 3, cell_count)
        export_graph(FitScore(), fit_example, ["fit_db"], fit_path)
    export_graph(network, example, ["cells", "fit_db"], path)


def export_graph(
    module: torch.nn.Module, example: dict[str, Tensor], output_names: list[str], path: Path
) -> None:
    """Export `module` as an ONNX graph with dynamic shapes, and the input names of `example`."""
    dynamic_axes = {
        name: {axis: f"{name}_{axis}" for axis in range(value.dim())}
        for name, value in example.items()
        if name != "penalties"
    }
    torch.onnx.export(
        module,
        tuple(example.values()),
        path,
        input_names=list(example),
        output_names=output_names,
        dynamic_axes=dynamic_axes,
        # This keeps the learned parameters readable under their own names.
        do_constant_folding=False,
        opset_version=17,
        dynamo=False,
    )
    onnx.checker.check_model(path)


@click.command(help=__doc__)
@click.argument("prior", type=click.Choice(list(ITERATION_COUNTS)))
@click.argument("files", nargs=-1, required=True, type=click.Path(exists=True))
@click.option("--steps", default=300, show_default=True)
@click.option(
    "--out", type=click.Path(path_type=Path), default=GRAPH_DIRECTORY, help="Output directory."
)
def main(prior: str, files: tuple[str, ...], steps: int, out: Path) -> None:
    torch.manual_seed(0)
    np.random.seed(0)
    systems = [
        [torch.from_numpy(np.load(path)[n]) for n in ("basis", "eigenvalues")] for path in files
    ]
    network = (BinaryPriorAdmm if prior == "levels" else GaussianPriorAdmm)(ITERATION_COUNTS[prior])
    optimizer = torch.optim.Adam(network.parameters(), 0.04)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step in (progress := trange(steps)):
        system = systems[step % len(systems)]
        if isinstance(network, BinaryPriorAdmm):
            loss = _compute_binary_loss(network, *system)
        else:
            loss = _compute_latent_loss(network, *system)
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        progress.set_postfix(log_error=f"{loss.item():.2f}")
    export_network(network, out / f"{prior}.onnx")
    write_manifest(out, [f"{name}.onnx" for name in (*ITERATION_COUNTS, "first", "fit")])


if __name__ == "__main__":
    main()
