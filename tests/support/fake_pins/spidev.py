"""A fake spidev. Logs each write with the level of the mask's data/command pin."""

import os
from pathlib import Path


class SpiDev:
    __slots__ = ("folder", "max_speed_hz", "mode")

    def open(self, bus, device):
        if (bus, device) not in ((0, 0), (0, 1)):
            raise FileNotFoundError(2, "No such file or directory")
        self.folder = Path(os.environ["FAKE_PINS"])

    def writebytes2(self, values):
        is_data = (self.folder / "25.log").read_text().split()[-1]
        with (self.folder / "spi.log").open("a") as log:
            log.write(f"{self.mode} {self.max_speed_hz} {is_data} {bytes(values).hex()}\n")

    def close(self):
        self.folder = None
