"""Measurement of information leakage. It needs the `audit` extra; the core never imports it."""
