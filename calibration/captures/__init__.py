"""Model fitting and image reconstruction for captures from other rigs."""
