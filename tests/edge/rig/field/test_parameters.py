"""Sampled parameters cover their documented ranges and stay within them."""

import math

import pytest

from edge.rig.field.parameters import sample_parameters

PARAMETER_SETS = [sample_parameters(seed) for seed in range(400)]
RANGES = {
    "red primary": (lambda u: u.spectra.monitor.peaks[:1], 605, 630),
    "green primary": (lambda u: u.spectra.monitor.peaks[1:2], 525, 545),
    "blue primary": (lambda u: u.spectra.monitor.peaks[2:], 445, 460),
    "red primary's width": (lambda u: u.spectra.monitor.widths[:1], 35, 65),
    "green primary's width": (lambda u: u.spectra.monitor.widths[1:2], 55, 90),
    "blue primary's width": (lambda u: u.spectra.monitor.widths[2:], 20, 30),
    "red edges": (lambda u: [u.spectra.mask.red_edge, u.spectra.sensor.red_edge], 580, 595),
    "green peaks": (lambda u: [u.spectra.mask.green_peak, u.spectra.sensor.green_peak], 530, 545),
    "blue peaks": (lambda u: [u.spectra.mask.blue_peak, u.spectra.sensor.blue_peak], 455, 470),
    "mask widths": (lambda u: [u.spectra.mask.green_width, u.spectra.mask.blue_width], 70, 125),
    "mask floors": (lambda u: u.spectra.mask.floors, 0.005, 0.06),
    "sensor widths": (
        lambda u: [u.spectra.sensor.green_width, u.spectra.sensor.blue_width],
        80,
        120,
    ),
    "sensor floors": (lambda u: u.spectra.sensor.floors, 0.03, 0.06),
    "glass": (lambda u: [u.glass_fraction], 0.3, 0.6),
    "dimming": (lambda u: [u.monitor_dimming_degrees, u.pixel_dimming_degrees], 40, 70),
    "slant blur": (lambda u: [u.slant_blur_px], 0, 5),
    "closed on axis": (lambda u: [u.closed_on_axis], 0.005, 0.02),
    "closed at edge": (lambda u: u.closed_at_edge, 0.05, 0.25),
    "crosstalk": (lambda u: [u.crosstalk_at_edge], 0.1, 0.3),
    "turn": (lambda u: [u.turn_degrees], -3, 3),
    "tip": (lambda u: [math.hypot(*u.lean_degrees)], 0, 5),
    "off centre": (lambda u: [math.hypot(*u.offset_mm)], 0, 20),
    "lag": (lambda u: [u.lag_seconds], 0.01, 0.03),
    "response": (lambda u: [u.response_seconds], 0.003, 0.01),
    "tail": (lambda u: [u.tail_fraction], 0.01, 0.04),
    "tail's length": (lambda u: [u.tail_seconds], 0.03, 0.06),
    "mask ripple": (lambda u: [u.mask_ripple], 0.01, 0.04),
    "mask refresh": (lambda u: [u.mask_ripple_hz], 35, 90),
    "backlight ripple": (lambda u: [u.backlight_ripple], 0, 0.2),
    "backlight rate": (lambda u: [u.backlight_ripple_hz], 200, 1000),
    "linearity": (lambda u: [u.nonlinearity], 0, 0.04),
    "row noise": (lambda u: [u.row_noise_electrons], 0.1, 0.3),
    "ambient": (lambda u: [u.ambient_share], 0.01, 0.06),
    "mains": (lambda u: [u.ambient_flicker_hz], 100, 120),
    "monitor": (lambda u: [u.monitor.inches], 7, 27),
    "distance": (lambda u: [u.monitor.distance_mm], 90, 350),
    "gap": (lambda u: [u.gap_mm], 2.5, 4.5),
    "light": (lambda u: [u.light], 0.5, 2),
}


@pytest.mark.parametrize("name", RANGES)
def test_sampled_values_cover_documented_range(name):
    read, low, high = RANGES[name]
    values = [value for parameters in PARAMETER_SETS for value in read(parameters)]
    tolerance = 0.03 * (high - low)
    assert low <= min(values) < low + tolerance
    assert high - tolerance < max(values) <= high


def test_one_rig_in_five_has_a_diffuser():
    assert sum(parameters.diffuser for parameters in PARAMETER_SETS[13:53]) == 8


def test_parameter_sampling_is_deterministic():
    assert sample_parameters(7) == PARAMETER_SETS[7] != PARAMETER_SETS[8]
