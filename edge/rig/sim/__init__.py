"""The reference rig, simulated."""
