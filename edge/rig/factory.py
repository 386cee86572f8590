"""Opens a rig by name: the Raspberry Pi, a simulator or a plug-in."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from importlib.metadata import entry_points

from edge.config import Config
from edge.errors import HardwareError, InputError, LmicError
from edge.rig.protocols import Rig

PLUGIN_ENTRY_POINT_GROUP = "lmic_edge.rigs"
# The enrollment stores these names. They contain a space, so they cannot clash with a plug-in's.
FIELD_RIG_NAME = "sim --field"
COMPACT_RIG_NAME = "sim --compact"


def open_rig(rig_name: str, seed: int, config: Config) -> AbstractContextManager[Rig]:
    """Return a context manager for the named rig. There is no fallback to another rig.

    `seed` selects the simulated device, and is passed to a plug-in.
    """
    if rig_name == "sim":
        from edge.rig.sim.rig import create_simulated_rig

        return nullcontext(create_simulated_rig(config.sim, seed)[0])
    if rig_name == FIELD_RIG_NAME:
        from edge.rig.field.rig import create_field_rig

        return nullcontext(create_field_rig(seed, config.sim.noise_seed or None)[0])
    if rig_name == COMPACT_RIG_NAME:
        from edge.rig.field.compact import sample_compact_parameters
        from edge.rig.field.rig import create_field_rig

        parameters = sample_compact_parameters(seed, config.sim)
        return nullcontext(create_field_rig(seed, config.sim.noise_seed or None, parameters)[0])
    if rig_name == "pi":
        from edge.rig.pi.rig import open_pi_rig

        return open_pi_rig(config)
    return _open_plugin(rig_name, seed)


@contextmanager
def _open_plugin(name: str, seed: int) -> Iterator[Rig]:
    """Open the rig of the entry point `name`, and validate its camera and mask shapes."""
    plugins = entry_points(group=PLUGIN_ENTRY_POINT_GROUP)
    if name not in plugins.names:
        raise InputError(
            f"there is no rig named {name!r}",
            hint=f"use one of {', '.join(['pi', 'sim', *sorted(plugins.names)])}, or install the "
            "package that provides it",
        )
    hint = f"see the package that provides {plugins[name].value}"
    with ExitStack() as stack:
        try:
            rig = stack.enter_context(plugins[name].load()(seed))
            shapes = tuple(rig.camera.shape), tuple(rig.mask.shape)
        except LmicError:
            raise
        except Exception as error:  # A plug-in can raise any exception.
            raise HardwareError(f"cannot open the rig {name!r}: {error!r}", hint=hint) from error
        if [len(shape) for shape in shapes] != [3, 3] or shapes[0][0] != 3:
            raise HardwareError(
                f"the rig {name!r} has a camera of shape {shapes[0]} and a mask of {shapes[1]}, "
                "not (3, rows, columns) and (rows, columns, colors)",
                hint=hint,
            )
        yield rig
