"""The calibration procedure, which accesses a rig only through an `ExposeFunction`."""
