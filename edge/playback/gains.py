"""Finds the gain codes of a block's slots, in a recording whose loudness was normalized."""

from edge.bundle.records import AUDIO_SLOTS_PER_BLOCK, StreamInfo, make_malformed_error
from models_onnx.codecs.gains import GAIN_BYTES_PER_FRAME, slice_gains


def get_slot_gains(
    stream_info: StreamInfo, gains_by_position: dict[int, bytes], position: int, frame_count: int
) -> bytes:
    """Return the gains of the recovered slot at `position`, or b"" without normalization.

    `gains_by_position` holds those of the block's records. A slot without a record was recovered
    from a parity slot, whose record has the gains of the whole block.
    """
    gains = gains_by_position.get(position)
    if gains is None:
        parity_gains = (
            value for key, value in gains_by_position.items() if key >= AUDIO_SLOTS_PER_BLOCK
        )
        first_frame = position * stream_info.frames_per_slot
        gains = slice_gains(next(parity_gains, b""), first_frame, frame_count)
    if len(gains) != (frame_count * GAIN_BYTES_PER_FRAME if stream_info.normalized else 0):
        raise make_malformed_error()
    return gains
