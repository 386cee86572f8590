"""Drivers for the devices on a Raspberry Pi."""
