"""The attack conditions of an audit. Recording and reconstruction are deferred until scoring."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial

import numpy as np

from calibration.optics.model import OpticalModel
from edge.audit.attacks import reconstruction
from edge.audit.attacks.layouts import AnalogLayout, ExactLayout, Layout
from edge.audit.attacks.testbed import AttackTestbed
from edge.audit.corpus import Clip
from edge.audit.rows import FILM, ORIGINAL, PLAYBACK, Condition
from edge.link.modes import EncodedSlot
from edge.link.scrambler import Scrambler
from models_onnx.arrays import Floats, Ints
from models_onnx.codecs.loudness import normalize_clip
from models_onnx.codecs.runtime import Codec

_PRIOR_FRAME_COUNT = 6000


def format_psf_attack_name(percent: int) -> str:
    return f"W = {percent}%" if percent else "wrong PSF (W = 0%)"


class Attacker:
    """The attacker's training latents, and the optical models that they measure on the replica.

    The latents are those of `attacker_speech` or, if that is None, samples of the codec's prior.
    """

    def __init__(
        self, testbed: AttackTestbed, codec: Codec, attacker_speech: Floats | None
    ) -> None:
        self.testbed = testbed
        self._guessed_models: dict[int, OpticalModel] = {}
        self.latents: Floats
        if attacker_speech is None:
            rng, prior = np.random.default_rng(0), codec.get_latent_prior()
            self.latents = rng.multivariate_normal(*prior, _PRIOR_FRAME_COUNT, check_valid="ignore")
        else:
            self.latents = codec.create_encoder().process_all(
                normalize_clip(attacker_speech, codec.info)
            )

    @cached_property
    def other_models(self) -> list[OpticalModel]:
        """The optical models of random masks, on which the NoPSF attack trains."""
        rng, mask = np.random.default_rng(), self.testbed.enrollment.mask
        masks = [
            reconstruction.guess_mask(mask, 0, rng)
            for _ in range(reconstruction.TRAINING_MASK_COUNT)
        ]
        return [self.testbed.measure_model(other_mask) for other_mask in masks]

    def get_guessed_model(self, percent: int) -> OpticalModel:
        """Return the cached model of a mask in which `percent` of the cells are known."""
        if percent not in self._guessed_models:
            rng = np.random.default_rng(percent)
            mask = reconstruction.guess_mask(self.testbed.enrollment.mask, percent / 100, rng)
            self._guessed_models[percent] = self.testbed.measure_model(mask)
        return self._guessed_models[percent]


class AttackedRecording:
    """`latents`, recorded in one layout on first use. Each attack returns the recovered codes."""

    def __init__(
        self, attacker: Attacker, layout: Layout, latents: Floats, is_scrambled: bool
    ) -> None:
        self._attacker, self._layout, self._latents = attacker, layout, latents
        self._is_scrambled, self._scrambler = is_scrambled, Scrambler(secrets.token_bytes(32))

    def decode_with_key(self) -> Ints:
        return self._layout.decode_counts(self._counts, self._slots, self._scrambler)

    def estimate_cells_with_guessed_psf(self, percent: int) -> Floats:
        model = self._attacker.get_guessed_model(percent)
        estimator = reconstruction.LinearEstimator(self._intercepted, model)
        return estimator.estimate_cells(self._intercepted.values)

    def estimate_latents_without_psf(self) -> Floats:
        return reconstruction.estimate_latents_without_psf(
            self._intercepted, self._attacker.other_models, self._is_scrambled
        )

    def run_guessed_psf_attack(self, percent: int) -> Ints:
        return self._layout.decode_cells(self.estimate_cells_with_guessed_psf(percent))

    def run_no_psf_attack(self) -> Ints:
        return self._layout.codec.quantize_latents(self.estimate_latents_without_psf())

    def run_known_plaintext_attack(self) -> Ints:
        return reconstruction.reconstruct_from_known_plaintext(
            self._intercepted, self._attacker.testbed, self._is_scrambled
        )

    def run_film_attack(self) -> Ints:
        return self._layout.decode_cells(self._layout.extract_cells(self._slots))

    def run_matched_film_attack(self) -> Ints:
        filmed_cells = self._layout.extract_cells(self._slots)
        return reconstruction.match_magnitudes(
            self._layout, filmed_cells, self._latents, self._is_scrambled
        )

    @cached_property
    def _slots(self) -> list[EncodedSlot]:
        return self._layout.encode_slots(
            self._latents, self._scrambler if self._is_scrambled else None
        )

    @cached_property
    def _counts(self) -> Ints:
        return self._attacker.testbed.capture_counts(
            [picture for picture, _ in self._slots], self._layout.capture
        )

    @cached_property
    def _intercepted(self) -> reconstruction.InterceptedMeasurements:
        measurements = self._attacker.testbed.dequantize_counts(self._counts, self._layout.capture)
        return reconstruction.InterceptedMeasurements(self._layout, measurements)


class Experiment:
    """The attacks on `trial_clips`."""

    def __init__(
        self,
        testbed: AttackTestbed,
        codec: Codec,
        trial_clips: Sequence[Clip],
        attacker_speech: Floats | None,
    ) -> None:
        self.testbed, self.codec, self._trial_clips = testbed, codec, trial_clips
        self._attacker = Attacker(testbed, codec, attacker_speech)
        hop = codec.info.hop
        self._padded_clips = [
            np.pad(clip.samples, (0, -len(clip.samples) % hop)) for clip in trial_clips
        ]

    @cached_property
    def latents(self) -> Floats:
        samples = normalize_clip(np.concatenate(self._padded_clips), self.codec.info)
        return self.codec.create_encoder().process_all(samples)

    def iter_conditions(
        self, groups: Sequence[int], attack_kinds: Sequence[str], known_percentages: Sequence[int]
    ) -> Iterator[Condition]:
        """Yield the controls and attacks for each of `groups`, where 0 selects exact mode.

        A recording is freed once its conditions are no longer referenced.
        """
        yield Condition(
            "", ORIGINAL, "control", lambda: [clip.samples for clip in self._trial_clips]
        )
        layout_arguments = self.testbed.key, self.codec, self._attacker.latents
        for group in groups:
            layout = (
                AnalogLayout(*layout_arguments, group) if group else ExactLayout(*layout_arguments)
            )
            for role in ("default", "unscrambled"):
                recording = AttackedRecording(
                    self._attacker, layout, self.latents, role == "default"
                )
                if role == "default":
                    playback = partial(self._decode_clips, recording.decode_with_key)
                    yield Condition(layout.name, PLAYBACK, "control", playback)
                rows: list[tuple[str, str, Callable[[], Ints]]] = [
                    *(
                        (
                            "psf",
                            format_psf_attack_name(percent),
                            partial(recording.run_guessed_psf_attack, percent),
                        )
                        for percent in known_percentages
                    ),
                    ("nopsf", "NoPSF", recording.run_no_psf_attack),
                    ("plaintext", "known plaintext", recording.run_known_plaintext_attack),
                    ("film", FILM, recording.run_film_attack),
                ]
                if group:
                    rows.append(
                        ("film", "film, matched by magnitudes", recording.run_matched_film_attack)
                    )
                for kind, name, recover_codes in rows:
                    if kind in attack_kinds:
                        yield Condition(
                            layout.name, name, role, partial(self._decode_clips, recover_codes)
                        )

    def _decode_clips(self, recover_codes: Callable[[], Ints]) -> list[Floats]:
        """Decode the recovered codes, and split the audio into the trial clips."""
        samples = self.codec.create_decoder().process_all(recover_codes())
        starts = np.cumsum([0, *map(len, self._padded_clips)])
        return [
            samples[start : start + len(clip.samples)]
            for start, clip in zip(starts, self._trial_clips, strict=False)
        ]
