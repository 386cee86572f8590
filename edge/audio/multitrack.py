"""Mixing of a file's audio tracks into one mono stream.

Tracks often repeat each other: a stereo and a surround version, or a full mix and its stems. A
plain sum would then clip or cancel, and a plain mean would attenuate independent talkers. For each
step of 0.5 s, the mixer therefore finds the peak normalized cross-correlation r[i, j] of each pair
of tracks, matches the delay and polarity of correlated tracks, and sums them with the weights

    w[i] = 1 / sum_j r[i, j]^2 * min(1, rms[j] / rms[i]),

where r[i, i] = 1, and r[i, j] = 0 for uncorrelated tracks. Independent tracks get weight 1, and
n copies get 1 / n each. No weight is zero, so audio that only one track contains is kept.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from edge.audio.dsp import rechunk_blocks
from models_onnx.arrays import Floats

_STEP_SECONDS = 0.5
_CROSSFADE_SECONDS = 0.02
# Covers the encoder delay by which two versions of the same audio can differ.
_MAX_DELAY_SECONDS = 0.15
_MIN_CORRELATION = 0.6
# A track replaces another as the timing reference only if it has this many times the energy.
_REFERENCE_HYSTERESIS = 4.0


def mix_tracks(tracks: Sequence[Iterable[Floats]], sample_rate: int) -> Iterator[Floats]:
    """Yield the mix of mono `tracks` that start together. It is as long as the longest track."""
    step_frames = round(_STEP_SECONDS * sample_rate)
    fade_frames = round(_CROSSFADE_SECONDS * sample_rate)
    max_delay = round(_MAX_DELAY_SECONDS * sample_rate)
    context_frames = max_delay + fade_frames
    fade_in = np.linspace(0, 1, fade_frames)
    order = list(range(len(tracks)))
    # A polarity persists through steps in which the shared audio is too weak to measure.
    polarities = np.ones(len(tracks))
    overlap: Floats | None = None
    for window, frame_count in _iter_windows(tracks, step_frames, context_frames):
        energies = np.square(window).sum(axis=1)
        ranks = np.argsort(order)
        order = np.argsort(-energies / _REFERENCE_HYSTERESIS**ranks, kind="stable").tolist()
        active = [index for index in order if energies[index]] or order[:1]
        mix, signs = _mix_window((window * polarities[:, None])[active], max_delay)
        polarities[active] *= signs
        mix = mix[context_frames : context_frames + step_frames + fade_frames]
        # Simultaneous loud talkers are attenuated, and not clipped.
        mix /= max(1.0, float(np.abs(mix).max()))
        if overlap is not None:
            mix[:fade_frames] = overlap + (mix[:fade_frames] - overlap) * fade_in
        overlap = mix[step_frames:]
        yield mix[:frame_count].astype(np.float32)


def _iter_windows(
    tracks: Sequence[Iterable[Floats]], step_frames: int, context_frames: int
) -> Iterator[tuple[Floats, int]]:
    """Yield each step with `context_frames` on both sides, and its length without padding.

    A window has shape (tracks, step_frames + 2 * context_frames).
    """

    def iter_steps() -> Iterator[tuple[Floats, int]]:
        streams = [
            rechunk_blocks((block[None] for block in track), step_frames) for track in tracks
        ]
        for blocks in itertools.zip_longest(*streams, fillvalue=np.zeros((1, 0), np.float32)):
            step = np.zeros((len(tracks), step_frames))
            for row, block in zip(step, blocks, strict=True):
                row[: block.shape[1]] = block[0]
            yield step, max(block.shape[1] for block in blocks)
        yield np.zeros((len(tracks), step_frames)), 0

    previous: Floats = np.zeros((len(tracks), context_frames))
    for (step, frame_count), (following, _) in itertools.pairwise(iter_steps()):
        yield np.hstack([previous, step, following[:, :context_frames]]), frame_count
        previous = step[:, -context_frames:]


def _mix_window(window: Floats, max_delay: int) -> tuple[Floats, Floats]:
    """Return the weighted sum of the rows of `window`, each aligned to a row above it.

    Also return the sign that was applied to each row. The first and last `max_delay` samples of
    the sum are invalid.
    """
    signs = np.ones(len(window))
    if len(window) == 1:
        return np.asarray(window[0]), signs
    norms = np.linalg.norm(window, axis=1)
    fft_size = 1 << (window.shape[1] + 2 * max_delay).bit_length()
    delays = np.arange(-max_delay, max_delay + 1)
    spectra = np.fft.rfft(window / norms[:, None], fft_size)
    similarity = np.eye(len(window))
    for index in range(1, len(window)):
        # Shape (earlier tracks, delays).
        correlations = np.fft.irfft(spectra[:index] * spectra[index].conj(), fft_size)[:, delays]
        peaks = np.abs(correlations).max(axis=1)
        is_correlated = peaks >= _MIN_CORRELATION
        if not is_correlated.any():
            continue
        similarity[index, :index] = similarity[:index, index] = is_correlated * peaks**2
        correlation = correlations[is_correlated.argmax()]
        peak_index = np.abs(correlation).argmax()
        signs[index] = np.sign(correlation[peak_index])
        window[index] = signs[index] * np.roll(window[index], delays[peak_index])
        spectra[index] = np.fft.rfft(window[index] / norms[index], fft_size)
    weights = 1 / (similarity * np.minimum(1, norms / norms[:, None])).sum(axis=1)
    return np.asarray(weights @ window), signs
