"""Helpers that decode a bundle, compare audio, and poll for a condition."""

import time

import numpy as np
import scipy.signal

from edge.bundle.reader import BundleReader
from edge.playback.decrypted_bundle import DecryptedBundle
from edge.playback.player import AudioStream

STFT_SIZE, STFT_HOP = 256, 64


def decode_bundle(path, key, partial=False, span=()):
    """Return the samples and the `Findings`. `span` is (start, end) or (start,) in seconds."""
    with BundleReader(path) as bundle:
        stream = AudioStream(DecryptedBundle(bundle, key, partial), *span)
        blocks, findings = list(stream), stream.get_result()
    return np.concatenate(blocks), findings


def correlate_spectrograms(decoded, reference):
    """Return the offset in seconds of `reference` in `decoded`, and their spectral correlation."""
    decoded_spectrogram, reference_spectrogram = (
        np.abs(scipy.signal.stft(samples, nperseg=STFT_SIZE, noverlap=STFT_SIZE - STFT_HOP)[2])
        ** 0.5
        for samples in (decoded, reference)
    )
    # With the mean spectrum removed, speech correlates only with the same utterance.
    reference_spectrogram -= reference_spectrogram.mean(axis=1, keepdims=True)
    start_frame = scipy.signal.correlate(
        decoded_spectrogram, reference_spectrogram, "valid"
    ).argmax()
    aligned = decoded_spectrogram[:, start_frame : start_frame + reference_spectrogram.shape[1]]
    aligned = aligned - aligned.mean(axis=1, keepdims=True)
    return start_frame * STFT_HOP / 16000, np.corrcoef(
        aligned.ravel(), reference_spectrogram.ravel()
    )[0, 1]


def wait_until(condition, timeout_seconds=30):
    """Poll `condition` until it returns a true value, and return that value."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was not met within {timeout_seconds} s"
        time.sleep(0.01)
    return value
