"""Time the paper's decoders, and print their seconds per frame as JSON.

Run it with the interpreter of a separate environment that has `lensless` and PyTorch. That
package is under the GPL, and is never a dependency of lmic-edge. Weights do not affect timing.
"""

import json
import timeit
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

# The paper's sensor image: (rows, columns, channels).
_IMAGE_SHAPE = (380, 507, 1)


def measure_fastest_seconds(function: Callable[[], object]) -> float:
    return min(timeit.repeat(function, repeat=3, number=1))


def main() -> None:
    lensless = import_module("lensless")
    unet_module = import_module("lensless.recon.drunet.network_unet")
    psf, frame = torch.rand(1, *_IMAGE_SHAPE), torch.rand(1, 1, *_IMAGE_SHAPE)

    def create_unet(*widths: int) -> Any:
        return unet_module.UNetRes(in_nc=2, out_nc=1, nc=list(widths), nb=4)

    learned = lensless.UnrolledADMM(
        psf,
        n_iter=5,
        pre_process=create_unet(32, 64, 112, 128),
        post_process=create_unet(32, 64, 116, 128),
        psf_network=create_unet(4, 8, 16, 32),
    ).eval()
    classical = lensless.ADMM(psf)
    classical.set_data(frame[0])
    with torch.no_grad():
        report = {
            "parameters": sum(parameter.numel() for parameter in learned.parameters()),
            "Learned": measure_fastest_seconds(lambda: learned(frame)),
            "ADMM-100": measure_fastest_seconds(
                lambda: classical.apply(n_iter=100, disp_iter=None, plot=False)
            ),
        }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
