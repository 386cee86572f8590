"""Seeded replacements for the random sources of an audit."""

import random
from contextlib import nullcontext

import numpy as np

from edge.rig.sim.rig import create_simulated_rig


def open_seeded_rig(_kind, seed, config, noise_seed=0):
    return nullcontext(create_simulated_rig(config.sim, seed, noise_seed)[0])


def seed_random_sources(monkeypatch):
    """Seed the masks, scrambler keys, voices and noise that this process draws."""
    source, default_rng = random.Random(0), np.random.default_rng
    monkeypatch.setattr("secrets.token_bytes", source.randbytes)
    monkeypatch.setattr("secrets.SystemRandom", lambda: source)
    monkeypatch.setattr(
        "numpy.random.default_rng",
        lambda seed=None: default_rng(source.getrandbits(64) if seed is None else seed),
    )
