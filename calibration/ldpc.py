"""The inner code of exact mode: a systematic repeat-accumulate LDPC code of any length and rate.

Check j belongs to layer j % 4. Each message bit m[i] takes part in one check of each layer, chosen
by a fixed pseudorandom permutation. With S(j) the message bits of check j, the parity bits are

    p[j] = p[j - 1] xor (xor of m[i] for i in S(j)),    p[-1] = 0

Decoding is layered normalized min-sum belief propagation on log-likelihood ratios (LLRs), which are
positive for a 0 bit. For each check c of a layer and each of its variables v,

    Q[v, c] = L[v] - R[c, v]
    R[c, v] = 0.78 * prod(sign(Q[u, c])) * min(|Q[u, c]|)    over the check's other variables u
    L[v] = Q[v, c] + R[c, v]

where L is the posterior LLR. No variable occurs twice in a layer, so a layer updates in one step.
"""

import hashlib
from functools import lru_cache

import numpy as np

from models_onnx.arrays import Bytes, Floats, Ints

LAYER_COUNT = 4
_MAX_ITERATIONS = 30
# Min-sum overestimates the magnitude of check messages, and this factor corrects it.
_MIN_SUM_SCALE = 0.78
# Soft bits are clipped to this magnitude, since dust may cover any cell.
_MAX_SOFT_BIT = 0.995
_KNOWN_ZERO_LLR = np.float32(1e4)


class LdpcCode:
    """A code of `codeword_bits` bits, of which `check_count` (a multiple of 4) are parity."""

    def __init__(self, codeword_bits: int, check_count: int) -> None:
        self.codeword_bits = codeword_bits
        self.check_count = check_count
        self.message_bits = codeword_bits - check_count
        # The screen cell of each codeword bit. Message bits precede parity bits.
        self.interleaver = _generate_permutation("cells", codeword_bits)
        checks_per_layer = check_count // LAYER_COUNT
        message_degree = -(-self.message_bits // checks_per_layer)
        # The variable indices of each check, with shape (layers, check degree, checks per layer).
        # The index `codeword_bits` is a padding variable that is always 0.
        self._check_variables = np.full(
            (LAYER_COUNT, message_degree + 2, checks_per_layer), codeword_bits
        )
        for layer, variables in enumerate(self._check_variables):
            variables.reshape(-1)[: self.message_bits] = _generate_permutation(
                f"layer {layer}", self.message_bits
            )
            variables[-1] = self.message_bits + layer + LAYER_COUNT * np.arange(checks_per_layer)
            variables[-2] = variables[-1] - 1
        self._check_variables[0, -2, 0] = codeword_bits

    def encode(self, message: Bytes) -> Bytes:
        """Return the interleaved codeword for the bit array `message`, padded with zeros."""
        codeword = np.zeros(self.codeword_bits + 1, np.uint8)
        codeword[: len(message)] = message
        check_sums = np.bitwise_xor.reduce(codeword.take(self._check_variables), axis=1)
        codeword[self.message_bits : -1] = np.bitwise_xor.accumulate(check_sums.T.ravel())
        interleaved = np.empty(self.codeword_bits, np.uint8)
        interleaved[self.interleaver] = codeword[:-1]
        return interleaved

    def decode(self, soft_bits: Floats, max_iterations: int = _MAX_ITERATIONS) -> Bytes:
        """Return the decoded messages, with shape (codewords, message_bits).

        `soft_bits` has shape (codewords, codeword_bits) and holds each cell's expected value, from
        -1 (a 0 bit) to 1. The channel LLR is -artanh(soft bit), half the true LLR, which min-sum
        ignores. A codeword that does not converge yields its last hard decision, so callers need a
        checksum.
        """
        # With codewords on the last axis, indexing by variable copies whole rows.
        channel_llr = -np.arctanh(
            soft_bits.T[self.interleaver].clip(-_MAX_SOFT_BIT, _MAX_SOFT_BIT), dtype=np.float32
        )
        posterior_llr = np.pad(channel_llr, ((0, 1), (0, 0)), constant_values=_KNOWN_ZERO_LLR)
        messages = np.empty((len(soft_bits), self.message_bits), np.uint8)
        check_to_variable = np.zeros((*self._check_variables.shape, len(soft_bits)), np.float32)
        pending = np.arange(len(soft_bits))
        for iteration in range(max_iterations):
            hard_bits = posterior_llr < 0
            syndromes = np.bitwise_xor.reduce(hard_bits.take(self._check_variables, 0), axis=1)
            is_pending = syndromes.any(axis=(0, 1)) & (iteration + 1 < max_iterations)
            if not is_pending.all():
                messages[pending[~is_pending]] = hard_bits[: self.message_bits, ~is_pending].T
                pending = pending[is_pending]
                posterior_llr = posterior_llr.compress(is_pending, axis=-1)
                check_to_variable = check_to_variable.compress(is_pending, axis=-1)
            if not len(pending):
                break
            for layer, variables in enumerate(self._check_variables):
                variable_to_check = posterior_llr.take(variables, 0) - check_to_variable[layer]
                check_to_variable[layer] = _update_check_nodes(variable_to_check)
                posterior_llr[variables] = variable_to_check + check_to_variable[layer]
                posterior_llr[-1] = _KNOWN_ZERO_LLR
        return messages


@lru_cache(maxsize=4)
def get_ldpc_code(codeword_bits: int, check_count: int) -> LdpcCode:
    """Return a cached code."""
    return LdpcCode(codeword_bits, check_count)


def _update_check_nodes(variable_to_check: Floats) -> Floats:
    """Return the check-to-variable messages of one normalized min-sum update.

    `variable_to_check` has shape (check degree, checks, codewords). Each output has the product of
    the other inputs' signs, and their minimum magnitude times `_MIN_SUM_SCALE`.
    """
    magnitudes = np.abs(variable_to_check)
    minimum = magnitudes.min(axis=0)
    is_minimum = magnitudes == minimum
    # Arithmetic on the mask is several times faster than `np.where`.
    second_minimum = (magnitudes + is_minimum * _KNOWN_ZERO_LLR).min(axis=0)
    is_unique = is_minimum.sum(axis=0, dtype=np.int16) == 1
    output_magnitudes = np.maximum(minimum, is_minimum * (second_minimum * is_unique))
    is_odd = np.bitwise_xor.reduce(np.signbit(variable_to_check), axis=0)
    scale = np.where(is_odd, np.float32(-_MIN_SUM_SCALE), np.float32(_MIN_SUM_SCALE))
    return np.asarray(np.copysign(output_magnitudes, variable_to_check) * scale)


def _generate_permutation(label: str, count: int) -> Ints:
    """Return a permutation of range(count) derived from `label`. The bundle format fixes it."""
    random_bytes = hashlib.shake_256(f"lmic/2 {label}".encode()).digest(8 * count)
    return np.argsort(np.frombuffer(random_bytes, "<u8"), kind="stable")
