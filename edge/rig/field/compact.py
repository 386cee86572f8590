"""Field rigs with the geometry of the compact build: a small panel and a diffuser."""

from dataclasses import replace

from edge.rig.field.parameters import FieldRigParameters, Monitor, sample_parameters
from edge.sim_config import SimSettings

# Each panel is half its diagonal from the diffuser.
COMPACT_PANELS = (
    # The Raspberry Pi Touch Display 2, whose native orientation is portrait.
    Monitor(5, 1280, 720, 63),
    Monitor(3.5, 320, 480, 45),
    Monitor(4.3, 480, 800, 55),
    Monitor(5, 480, 800, 63),
    Monitor(7, 600, 1024, 89),
)


def sample_compact_parameters(seed: int, reference: SimSettings) -> FieldRigParameters:
    """Return the field rig of `seed` with a diffuser and one of `COMPACT_PANELS`.

    Every other sampled parameter is unchanged. `reference` supplies those that are not sampled.
    """
    parameters = sample_parameters(seed)
    panel = COMPACT_PANELS[seed % len(COMPACT_PANELS)]
    # A portrait panel is mounted with its long side parallel to the sensor's.
    mounting_degrees = 90 if panel.height > panel.width else 0
    return replace(
        parameters,
        monitor=panel,
        diffuser=True,
        turn_degrees=parameters.turn_degrees + mounting_degrees,
        reference=reference,
    )
