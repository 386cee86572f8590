"""Search for the best link: plan it from the model, test it on the rig, and replan if needed."""

from dataclasses import replace
from functools import partial

import numpy as np

from calibration.errors import CalibrationError
from calibration.procedure import weak_link
from calibration.procedure.coding import TARGET_MARGIN_DB
from calibration.procedure.link_tester import LinkTester, TestedLink
from calibration.procedure.planning import LinkPlan, LinkPlanner
from calibration.procedure.timing import find_fastest_timing, relax_timing
from calibration.signals.exposure import Timing
from calibration.signals.patterns import Grid
from calibration.signals.settings import AcquisitionSettings
from models_onnx.arrays import Floats

_ERROR_EXPOSURE_COUNT = 12
# A link below this fraction of its planned code rate is replanned with the next safety factor.
_MIN_PLANNED_RATE_FRACTION = 0.8
# A timing that raises the error by less than this factor has little to gain from longer delays.
_MIN_RELAXED_ERROR_RATIO = 1.1
_SAFETY_FACTORS = (1, 2, 4, 10)
# This factor gives about a fifth more cells, which cost storage but no time. A weak link uses them
# if they carry one more frame. An even denser grid would need a code rate below the minimum.
_DENSE_SAFETY_FACTOR = 0.55


class LinkSearch:
    """Finds the best link for one optical model.

    `error_ratio` is the error power under the conservative timing, as a multiple of the sensor's
    noise power.
    """

    def __init__(
        self,
        tester: LinkTester,
        conservative_timing: Timing,
        overhead_seconds: float,
        max_cells: int,
    ) -> None:
        self.tester = tester
        self._conservative_timing = conservative_timing
        self._max_cells = max_cells
        self._overhead_seconds = overhead_seconds
        self._planner = LinkPlanner(tester.model, tester.noise_power)
        self._first_plan = self._plan_link(conservative_timing, 0, 1)
        self.error_ratio = np.inf
        if self._first_plan:
            self.error_ratio = float(
                self._measure_errors(self._first_plan, conservative_timing).mean()
            )

    def find_best_link(self) -> TestedLink:
        """Return the tested link with the highest bit rate, or raise `CalibrationError`."""
        if plan := self._first_plan:
            timing, error_ratio = find_fastest_timing(
                self._conservative_timing, partial(self._measure_errors, plan)
            )
            error_rate = max(error_ratio - 1, 0) / plan.exposure_seconds
            links = []
            for safety_factor in _SAFETY_FACTORS:
                if not (plan := self._plan_link(timing, error_rate, safety_factor)):
                    break
                link = self._evaluate_link(
                    plan.grid, replace(timing, exposure_seconds=plan.exposure_seconds)
                )
                links += [link] if link else []
                if link and link.code_rate > _MIN_PLANNED_RATE_FRACTION * plan.code_rate:
                    break
            if links:
                link = max(links, key=lambda link: link.get_bits_per_second(self._overhead_seconds))
                if not weak_link.is_weak(link.payload_bits):
                    return link
                # Rare corrupted exposures lower the code rate, but hardly raise the mean error.
                is_timing_suspect = (
                    safety_factor > _SAFETY_FACTORS[0]
                    or error_ratio > _MIN_RELAXED_ERROR_RATIO * self.error_ratio
                )
                return self._refine_weak_link(link, error_rate, is_timing_suspect)
        raise CalibrationError(
            f"no grid or exposure leaves the link {TARGET_MARGIN_DB} dB of noise margin",
            hint="brighten the screen, shield the camera from other light, fix both firmly, and "
            "check the mask's distance from the sensor",
        )

    def _refine_weak_link(
        self, link: TestedLink, error_rate: float, is_timing_suspect: bool
    ) -> TestedLink:
        """Test settings near those of `link`, and return the link with the highest frame rate."""
        links = [link]
        if is_timing_suspect:
            timings = relax_timing(link.acquisition.timing)
            links += filter(None, (self._evaluate_link(link.grid, timing) for timing in timings))
        best_link = max(links, key=self._compute_frame_rate)

        if dense_plan := self._plan_link(link.acquisition.timing, error_rate, _DENSE_SAFETY_FACTOR):
            cell_ratio = dense_plan.grid.cells / link.grid.cells
            for tested in links:
                timing = tested.acquisition.timing
                predicted_bits = weak_link.predict_payload_bits(tested.payload_bits, cell_ratio)
                if weak_link.compute_frame_rate(
                    predicted_bits, timing, self._overhead_seconds
                ) > self._compute_frame_rate(best_link):
                    best_link = self._select_faster_link(best_link, dense_plan.grid, timing)

        timing = best_link.acquisition.timing
        seconds = weak_link.propose_longer_exposure(
            best_link.payload_bits, timing, self._overhead_seconds
        )
        if seconds and seconds <= self._conservative_timing.exposure_seconds:
            longer_timing = replace(timing, exposure_seconds=seconds)
            return self._select_faster_link(best_link, best_link.grid, longer_timing)
        return best_link

    def _select_faster_link(self, link: TestedLink, grid: Grid, timing: Timing) -> TestedLink:
        """Return a new link of `grid` and `timing` if its frame rate is higher, or else `link`."""
        links = filter(None, [link, self._evaluate_link(grid, timing)])
        return max(links, key=self._compute_frame_rate)

    def _compute_frame_rate(self, link: TestedLink) -> float:
        return weak_link.compute_frame_rate(
            link.payload_bits, link.acquisition.timing, self._overhead_seconds
        )

    def _plan_link(
        self, timing: Timing, error_rate: float, safety_factor: float
    ) -> LinkPlan | None:
        idle_seconds = timing.get_cycle_seconds(self._overhead_seconds) - timing.exposure_seconds
        max_exposure_seconds = self._conservative_timing.exposure_seconds
        return self._planner.plan_link(
            max_exposure_seconds, idle_seconds, self._max_cells, error_rate, safety_factor
        )

    def _make_acquisition(self, grid: Grid, timing: Timing) -> AcquisitionSettings:
        return self.tester.make_acquisition(self.tester.model.geometry.get_cell_bins(grid), timing)

    def _evaluate_link(self, grid: Grid, timing: Timing) -> TestedLink | None:
        return self.tester.evaluate_link(grid, self._make_acquisition(grid, timing))

    def _measure_errors(
        self, plan: LinkPlan, timing: Timing, exposure_count: int = _ERROR_EXPOSURE_COUNT
    ) -> Floats:
        timing = replace(timing, exposure_seconds=plan.exposure_seconds)
        return self.tester.measure_error_ratios(
            plan.grid, self._make_acquisition(plan.grid, timing), exposure_count
        )
