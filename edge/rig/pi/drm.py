"""Numbers the connected screens across all DRM cards.

SDL opens a single card, by default the first that it finds with a connected screen. On a Pi 5,
each DSI port is a card of its own, and the cards' indices depend on the order of probing.
"""

from collections import defaultdict
from pathlib import Path

from edge.errors import HardwareError

DRM_DIRECTORY = Path("/sys/class/drm")


def locate_screen(number: int) -> tuple[int, int] | None:
    """Return screen `number` as (card index, SDL display index), or None if none is connected.

    Cards are ordered by their connectors' names, which puts DSI before HDMI at every boot.
    """
    connectors_by_card = defaultdict(list)
    for status_path in sorted(DRM_DIRECTORY.glob("card*-*/status")):
        card_name, _, connector_name = status_path.parent.name.partition("-")
        # SDL applies the same condition.
        if status_path.read_text() == "connected\n" and status_path.with_name("modes").read_text():
            connectors_by_card[int(card_name.removeprefix("card"))].append(connector_name)
    cards = sorted(connectors_by_card.items(), key=lambda card: card[1])
    locations = [(card, index) for card, names in cards for index in range(len(names))]
    if not locations:
        return None
    if number >= len(locations):
        connector_names = ", ".join(name for _, names in cards for name in names)
        raise HardwareError(
            f"screen {number} is not connected; the connected screens are {connector_names}",
            hint=f"set number under [screen] in lmic.toml to at most {len(locations) - 1}",
        )
    return locations[number]
