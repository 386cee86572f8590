"""The runtime of the learned decoder, which `lmic-edge train` creates."""
