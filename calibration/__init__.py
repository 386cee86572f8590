"""The numerics of the optical link: signals, optical models, LDPC coding and calibration."""
