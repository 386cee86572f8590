"""The recorder's devices: their protocols, the Raspberry Pi drivers and the simulators."""
