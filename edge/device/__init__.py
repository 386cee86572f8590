"""The device state, its encryption, and the calibration that enrolls a device."""
