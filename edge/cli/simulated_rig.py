"""The options by which `evaluate` and `train` select a simulated rig."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from edge.cli.common import reject_options
from edge.cli.passphrases import open_key

if TYPE_CHECKING:
    from edge.evaluation.device import SimulatedDevice

RIG_PARAMETER_NAMES = ("seed", "field", "key_path")
seed_option = click.option(
    "--seed", type=click.IntRange(0, 2**32), default=0, help="Selects the simulated rig."
)
field_option = click.option(
    "--field", is_flag=True, help="Simulate a rig with the faults of real parts."
)


def select_device(
    seed: int,
    field: bool,
    key_path: Path | None,
    passphrase_file: Path | None,
    home: Path,
    cache_directory: Path,
) -> "SimulatedDevice":
    """Return the rig enrolled in `home` if `key_path` is given, and otherwise a new one."""
    from edge.device.state import StateDirectory
    from edge.evaluation.device import SimulatedDevice
    from edge.keys.device_key import DeviceKey
    from edge.rig.factory import FIELD_RIG_NAME

    if key_path is None:
        rig_name = FIELD_RIG_NAME if field else "sim"
        return SimulatedDevice.from_seed(rig_name, seed, home, cache_directory)
    reject_options(["seed", "field"], "a new rig, but --psf selects the enrolled one")
    key = DeviceKey.from_key(open_key(key_path, passphrase_file))
    return SimulatedDevice.from_enrollment(StateDirectory(home), key)
