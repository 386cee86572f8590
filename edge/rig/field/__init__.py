"""Simulated rigs with the faults of real parts, drawn at random from a seed."""
