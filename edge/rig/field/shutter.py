"""Integrates time-varying light over the rows of one rolling-shutter exposure."""

import numpy as np
from scipy.signal import lfilter

from edge.rig.field.disturbance import Disturbance
from edge.rig.field.parameters import FieldRigParameters
from models_onnx.arrays import Floats

_TIME_STEP_SECONDS = 25e-6


class RollingShutter:
    """Results are in equivalent seconds of steady light, with sensor rows along axis 0."""

    def __init__(
        self,
        parameters: FieldRigParameters,
        disturbance: Disturbance,
        phases: Floats,
        row_starts: Floats,
        exposure_seconds: float,
    ) -> None:
        """`phases` are in cycles: mask, backlight, PWM, ambient light and two vibration axes."""
        self._state, self._phases = disturbance, phases
        self._starts, self._ends = row_starts, row_starts + exposure_seconds
        step_count = int((self._ends[-1] - row_starts[0]) / _TIME_STEP_SECONDS) + 1
        self._times = row_starts[0] + _TIME_STEP_SECONDS * np.arange(step_count + 1)
        midpoints = self._times[:-1] + _TIME_STEP_SECONDS / 2

        def compute_ripple(depth: float, hz: float, phase: float) -> Floats:
            return np.asarray(1 + depth * np.sin(2 * np.pi * (hz * midpoints + phase)))

        mask = compute_ripple(
            0 if parameters.diffuser else parameters.mask_ripple,
            parameters.mask_ripple_hz,
            phases[0],
        )
        backlight = compute_ripple(
            parameters.backlight_ripple, parameters.backlight_ripple_hz, phases[1]
        )
        periods, cycle_fraction = np.divmod(disturbance.pwm_hz * self._times + phases[2], 1)
        switched_on = np.diff(
            periods * disturbance.pwm_duty + np.minimum(cycle_fraction, disturbance.pwm_duty)
        )
        screen = disturbance.brightness * mask * backlight * switched_on / disturbance.pwm_hz
        ambient = mask * compute_ripple(
            parameters.ambient_flicker, parameters.ambient_flicker_hz, phases[3]
        )

        self.ambient_seconds = self._integrate_rows(
            _integrate_backward(ambient * _TIME_STEP_SECONDS, np.inf)
        )
        self.backlight_seconds = self._integrate_rows(_integrate_backward(screen, np.inf))
        # The step response of a panel row, with a = `tail_fraction`, is 1 - (1 - a) exp(-t /
        # response_seconds) - a exp(-t / tail_seconds).
        self._terms = [
            (weight, time_constant, _integrate_backward(screen, time_constant))
            for weight, time_constant in (
                (1, np.inf),
                (parameters.tail_fraction - 1, parameters.response_seconds),
                (-parameters.tail_fraction, parameters.tail_seconds),
            )
        ]

    def integrate_step_response(self, scanout_times: Floats) -> Floats:
        """Return the light of screen rows lit from `scanout_times`: (sensor rows, screen rows)."""
        total = np.zeros((self._starts.size, scanout_times.size))
        for weight, time_constant, remaining in self._terms:
            at_scanout = np.interp(scanout_times, self._times, remaining)
            for sign, boundary_times in ((weight, self._starts), (-weight, self._ends)):
                age = boundary_times[:, None] - scanout_times
                at_boundary = np.interp(boundary_times, self._times, remaining)[:, None]
                if np.isfinite(time_constant):
                    at_boundary = at_boundary * np.exp(-np.clip(age / time_constant, 0, 50))
                total += sign * np.where(age >= 0, at_boundary, at_scanout)
        return total

    def sample_vibration(self) -> list[tuple[Floats, Floats]]:
        """Return pairs of a vibration shift in px and each row's fraction of time at it."""
        disturbance, first, last = self._state, self._starts[0], self._ends[-1]
        if not disturbance.shake_px:
            return [(np.zeros(2), np.ones(self._starts.size))]
        edges = np.linspace(
            first, last, int(np.clip(24 * disturbance.shake_hz * (last - first), 16, 96))
        )
        time_fractions = np.diff(edges.clip(self._starts[:, None], self._ends[:, None]))
        time_fractions /= time_fractions.sum(axis=1, keepdims=True)
        # The two axes vibrate at different frequencies, so the path does not retrace itself.
        cycles = np.outer(
            (edges[:-1] + edges[1:]) / 2, [disturbance.shake_hz, 0.77 * disturbance.shake_hz]
        )
        shifts = disturbance.shake_px * np.sin(2 * np.pi * (cycles + self._phases[4:]))
        return list(zip(shifts, time_fractions.T, strict=True))

    def _integrate_rows(self, remaining: Floats) -> Floats:
        first, last = (np.interp(at, self._times, remaining) for at in (self._starts, self._ends))
        return np.asarray(first - last)


def _integrate_backward(light: Floats, time_constant: float) -> Floats:
    """Return, at each time step t, the sum of light(u) exp(-(u - t) / time_constant) for u > t."""
    decay = np.exp(-_TIME_STEP_SECONDS / time_constant)
    return np.append(lfilter([np.sqrt(decay)], [1, -decay], light[::-1])[::-1], 0)
