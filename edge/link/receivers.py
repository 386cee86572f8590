"""The receivers, which demodulate the measurements of one block into payloads.

Each measurement y is aligned, divided by its brightness b and whitened by W (a whitening transform
with nuisance projection; see `calibration.optics.system`), which leaves a linear model:

    z = W(y / b) = A @ x + white noise of unit variance

ADMM estimates the cells x. The fit, or match score, is the signal-to-residual ratio in dB of A @ x
against z - A @ x. `calibration.optics.match` gives the threshold of a match.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from calibration.optics.alignment import find_best_shift
from calibration.optics.match import compute_match_threshold_db
from calibration.optics.system import LinearSystem
from calibration.signals.settings import AcquisitionSettings
from edge.bundle.records import Exposure, make_malformed_error
from edge.link.analog import AnalogLink
from edge.link.exact import ExactLink
from edge.link.scrambler import Scrambler
from models_onnx.admm.runtime import LatentPrior, solve_admm, solve_first_iteration
from models_onnx.arrays import Floats

# A fit that is this far below the calibrated fit starts a search for a shift.
_SHIFT_SEARCH_MARGIN_DB = 3.0
_MAX_SHIFT_SEARCHES_PER_BLOCK = 3
# A fit within this margin of a searched exposure's fit needs no search of its own.
_SIMILAR_FIT_MARGIN_DB = 1
# A fit that is this far below the calibrated fit needs all ADMM iterations.
_EARLY_EXIT_MARGIN_DB = 2.5
# The approximate variance of an analog cell.
_ANALOG_CELL_VARIANCE = 0.1
# Analog cells have no checksum. An exposure that the recorder did not validate needs this fit.
_MIN_UNVALIDATED_FIT_DB = 6.0


@dataclass(frozen=True)
class DecodedExposure:
    """A demodulated exposure. It may have a payload, and yet fit too poorly to be a match."""

    fit_db: float
    is_match: bool
    payload: bytes | None
    latents: Floats | None = None


class Receiver(ABC):
    """Demodulates exposures. It is stateless, so that playback can start at any block."""

    def __init__(
        self, system: LinearSystem, capture: AcquisitionSettings, expected_fit_db: float
    ) -> None:
        self._system, self._capture, self._expected_fit_db = system, capture, expected_fit_db
        self._match_threshold_db = compute_match_threshold_db(expected_fit_db)

    @abstractmethod
    def decode_exposures(self, exposures: Sequence[Exposure]) -> list[DecodedExposure]: ...

    def decode_blocks(self, blocks: Sequence[Sequence[Exposure]]) -> list[list[DecodedExposure]]:
        """Return what `decode_exposures` returns for each of `blocks`, which may be empty."""
        return [self.decode_exposures(exposures) if exposures else [] for exposures in blocks]

    @abstractmethod
    def _solve_cells(
        self, exposures: Sequence[Exposure], whitened: Floats
    ) -> tuple[Floats, Floats]:
        """Return the cells (problems, exposures, cells), and each exposure's fit in dB."""

    def _whiten_exposures(
        self, exposures: Sequence[Exposure], shifts: Floats | None = None
    ) -> Floats:
        """Return z (problems, exposures, coefficients), by default at the stored shifts."""
        if any(exposure.counts.shape[1:] != self._capture.window for exposure in exposures):
            raise make_malformed_error()
        if shifts is None:
            shifts = np.array([exposure.shift or (0, 0) for exposure in exposures], float)
        # One exposure at a time keeps BLAS on this thread. For a block it would start its own
        # threads, which busy-wait when the other workers occupy the cores.
        whitened = [
            self._system.prepare_measurements(
                self._capture.dequantize(exposure.counts[None]), shift
            )
            for exposure, shift in zip(exposures, shifts, strict=True)
        ]
        return np.concatenate(whitened, axis=1)

    def _refine_shifts(
        self, exposures: Sequence[Exposure], cells: Floats, fits_db: Floats
    ) -> tuple[Floats, Floats]:
        """Improve the results of `_solve_cells` for one block by searching for missing shifts.

        Return the cells with the shape (exposures, problems, cells), and the fits.
        """
        # Only an exposure that the recorder could not check lacks its shift.
        needs_search = np.array([exposure.shift is None for exposure in exposures])
        for _ in range(_MAX_SHIFT_SEARCHES_PER_BLOCK):
            poor_indices = np.flatnonzero(
                needs_search & (fits_db < self._expected_fit_db - _SHIFT_SEARCH_MARGIN_DB)
            )
            if not len(poor_indices):
                break
            # The middle one is least likely to have been exposed while the rig was moving.
            probe_index = int(poor_indices[len(poor_indices) // 2])
            shift = self._search_shift(exposures[probe_index])
            poor_exposures = [exposures[index] for index in poor_indices.tolist()]
            new_cells, new_fits_db = self._solve_at_shifts(
                poor_exposures, np.tile(shift, (len(poor_indices), 1))
            )
            is_better = new_fits_db > fits_db[poor_indices]
            cells[:, poor_indices[is_better]], fits_db[poor_indices[is_better]] = (
                new_cells[:, is_better],
                new_fits_db[is_better],
            )
            # Exposures that now fit about as well as the probe would gain nothing from a search.
            needs_search &= (
                fits_db
                < max(fits_db[probe_index], self._match_threshold_db) - _SIMILAR_FIT_MARGIN_DB
            )
            needs_search[probe_index] = False
        return cells.swapaxes(0, 1), fits_db

    def _search_shift(self, exposure: Exposure) -> Floats:
        return find_best_shift(
            lambda shifts: self._solve_at_shifts([exposure] * len(shifts), shifts)[1], np.zeros(2)
        )

    def _solve_at_shifts(
        self, exposures: Sequence[Exposure], shifts: Floats
    ) -> tuple[Floats, Floats]:
        return self._solve_cells(exposures, self._whiten_exposures(exposures, shifts))


class ExactReceiver(Receiver):
    """Recovers the payloads of exact-mode exposures."""

    def __init__(
        self,
        system: LinearSystem,
        capture: AcquisitionSettings,
        expected_fit_db: float,
        link: ExactLink,
        scrambler: Scrambler,
    ) -> None:
        super().__init__(system, capture, expected_fit_db)
        self._link, self._scrambler = link, scrambler

    def decode_exposures(self, exposures: Sequence[Exposure]) -> list[DecodedExposure]:
        return self.decode_blocks([exposures])[0]

    def decode_blocks(self, blocks: Sequence[Sequence[Exposure]]) -> list[list[DecodedExposure]]:
        """Solve all blocks in one ADMM batch, which reads the key's matrices only once.

        A block exits after the first iteration if all its exposures pass their checksums and fit
        about as well as in calibration. The solver treats exposures independently, and all other
        steps see one block at a time, so the results do not depend on how blocks are grouped.
        """
        all_exposures = list(chain.from_iterable(blocks))
        early_results = iter(self._decode_early(all_exposures) if all_exposures else [])
        results = [list(islice(early_results, len(exposures))) for exposures in blocks]
        for index, exposures in enumerate(blocks):
            if not all(result.is_match for result in results[index]):
                cells, fits_db = self._solve_cells(exposures, self._whiten_exposures(exposures))
                results[index] = self._decode_cells(exposures, cells, fits_db)
        return results

    def _decode_early(self, exposures: Sequence[Exposure]) -> list[DecodedExposure]:
        """Decode from ADMM's first iteration. Only a result that is a match is final."""
        batch = _pad_batch(self._whiten_exposures(exposures))
        cells, compute_fit_db = solve_first_iteration(self._system, batch)
        payloads, true_cells = self._link.decode_early(
            self._scrambler,
            [exposure.slot.exposure_index for exposure in exposures],
            cells.swapaxes(0, 1)[: len(exposures)],
        )
        fits_db = compute_fit_db(_pad_batch(true_cells.swapaxes(0, 1)))[: len(exposures)]
        min_fit_db = max(self._match_threshold_db, self._expected_fit_db - _EARLY_EXIT_MARGIN_DB)
        return [
            DecodedExposure(fit_db, fit_db >= min_fit_db and payload is not None, payload)
            for fit_db, payload in zip(fits_db.tolist(), payloads, strict=True)
        ]

    def _decode_cells(
        self, exposures: Sequence[Exposure], cells: Floats, fits_db: Floats
    ) -> list[DecodedExposure]:
        cells, fits_db = self._refine_shifts(exposures, cells, fits_db)
        exposure_numbers = [exposure.slot.exposure_index for exposure in exposures]
        payloads = self._link.decode_payloads(self._scrambler, exposure_numbers, cells)
        return [
            DecodedExposure(
                fit_db, fit_db >= self._match_threshold_db and payload is not None, payload
            )
            for fit_db, payload in zip(fits_db.tolist(), payloads, strict=True)
        ]

    def _solve_cells(
        self, exposures: Sequence[Exposure], whitened: Floats
    ) -> tuple[Floats, Floats]:
        # Playback already decodes several batches concurrently.
        cells, fits_db = solve_admm(self._system, _pad_batch(whitened), thread_count=1)
        return cells[:, : len(exposures)], fits_db[: len(exposures)]


def _pad_batch(batch: Floats) -> Floats:
    """Duplicate a single exposure, because onnxruntime rounds differently for a batch of one."""
    return batch.repeat(2, axis=1) if batch.shape[1] == 1 else np.ascontiguousarray(batch)


class AnalogReceiver(Receiver):
    """Recovers the latent frames of analog-mode exposures."""

    def __init__(
        self,
        system: LinearSystem,
        capture: AcquisitionSettings,
        link: AnalogLink,
        scrambler: Scrambler,
        to_payload: Callable[[Floats], bytes],
    ) -> None:
        # The noise has unit variance, so the expected fit is the signal power per coefficient.
        signal_power = _ANALOG_CELL_VARIANCE * system.eigenvalues.sum() / system.response.shape[1]
        super().__init__(system, capture, float(10 * np.log10(signal_power)))
        self._link, self._scrambler, self._to_payload = link, scrambler, to_payload

    def decode_exposures(self, exposures: Sequence[Exposure]) -> list[DecodedExposure]:
        if any(len(exposure.ranges) != self._link.frames_per_exposure for exposure in exposures):
            raise make_malformed_error()
        cells, fits_db = self._solve_cells(exposures, self._whiten_exposures(exposures))
        cells, fits_db = self._refine_shifts(exposures, cells, fits_db)
        cells = self._system.undo_brightness_normalization(cells[:, 0])
        latents = self._link.decode_latents(cells, *self._make_prior(exposures))
        return [
            DecodedExposure(
                fit_db,
                fit_db >= self._match_threshold_db,
                self._to_payload(frames) if self._is_playable(exposure, fit_db) else None,
                frames,
            )
            for exposure, fit_db, frames in zip(exposures, fits_db.tolist(), latents, strict=True)
        ]

    def _is_playable(self, exposure: Exposure, fit_db: float) -> bool:
        """Accept every exposure that the recorder validated, which is one that has a shift.

        The recorder compared it with the displayed pattern and kept no other copy of its audio.
        `fit_db` also counts noise at frequencies that carry no signal, so it cannot overrule that.
        """
        return exposure.shift is not None or fit_db >= min(
            self._match_threshold_db, _MIN_UNVALIDATED_FIT_DB
        )

    def _make_prior(self, exposures: Sequence[Exposure]) -> tuple[LatentPrior, Floats]:
        ranges = np.stack([exposure.ranges for exposure in exposures])
        exposure_numbers = [exposure.slot.exposure_index for exposure in exposures]
        return self._link.make_prior(self._scrambler, exposure_numbers, ranges), ranges

    def _solve_cells(
        self, exposures: Sequence[Exposure], whitened: Floats
    ) -> tuple[Floats, Floats]:
        return solve_admm(self._system, whitened, self._make_prior(exposures)[0])
