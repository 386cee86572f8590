"""Decoding of one stream of codes on several threads, by the overlap-save method."""

import math
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from models_onnx.arrays import Floats, Ints
from models_onnx.codecs.catalog import BUILT_IN_CODECS
from models_onnx.codecs.runtime import Codec
from models_onnx.graphs.streaming import GraphStream

_WORKER_COUNT = 2
# Segments double in length between these numbers of chunks. A short first one reduces latency, and
# long later ones reduce the share of the overlap.
_MIN_SEGMENT_CHUNKS = 4
_MAX_SEGMENT_CHUNKS = 32


class ParallelDecoder:
    """Returns the same samples as `codec.create_decoder()`, but may return them in later calls.

    Each segment is decoded by a new stream, which starts early by an overlap that covers the
    receptive field and the graph's delay. The output of the overlap is discarded. Segments start on
    chunk boundaries, so that every sample is rounded as in one continuous stream.
    """

    def __init__(self, codec: Codec) -> None:
        stream, info = codec.create_decoder(), codec.info
        self.chunk_frames, self.delay_rows = stream.chunk_frames, stream.delay_rows
        context_frames = info.reach_frames + self.delay_rows / info.hop
        self._overlap_frames = math.ceil(context_frames / self.chunk_frames) * self.chunk_frames
        self._codec, self._segment_chunks = codec, _MIN_SEGMENT_CHUNKS
        # The first `_repeated_frames` of the buffered codes belong to earlier segments.
        self._buffered_codes: Ints = np.empty((0, info.codebooks), np.int64)
        self._repeated_frames = 0
        # The executor's threads start on demand, and exit when it is garbage collected.
        self._executor = ThreadPoolExecutor(_WORKER_COUNT)
        self._pending = deque[Future[Floats]]()
        # It decodes the first segment, and the rest of a recording that ends within the second.
        self._first_stream: GraphStream | None = stream

    def push_rows(self, codes: Ints) -> Floats:
        """Append `codes` (frames, codebooks), and return the next samples that are finished."""
        self._buffered_codes = np.concatenate([self._buffered_codes, codes])
        outputs: list[Floats] = [np.empty(0, np.float32)]
        while len(self._buffered_codes) >= (
            frame_count := self._repeated_frames + self._segment_chunks * self.chunk_frames
        ):
            segment = self._buffered_codes[:frame_count], self._repeated_frames
            if self._first_stream and self._segment_chunks == _MIN_SEGMENT_CHUNKS:
                # The caller is waiting for the first samples, so they are not deferred.
                outputs.append(self._first_stream.push_rows(segment[0]))
            else:
                self._first_stream = None
                self._pending.append(self._executor.submit(_decode_segment, self._codec, *segment))
            self._repeated_frames = min(self._overlap_frames, frame_count)
            self._buffered_codes = self._buffered_codes[frame_count - self._repeated_frames :]
            self._segment_chunks = min(2 * self._segment_chunks, _MAX_SEGMENT_CHUNKS)
        while self._pending and (len(self._pending) > _WORKER_COUNT or self._pending[0].done()):
            outputs.append(self._pending.popleft().result())
        return np.concatenate(outputs)

    def flush_output(self) -> Floats:
        """End the stream, and return the remaining samples."""
        if self._first_stream:
            return self._first_stream.process_all(self._buffered_codes[self._repeated_frames :])
        last_samples = _decode_segment(
            self._codec, self._buffered_codes, self._repeated_frames, is_last=True
        )
        return np.concatenate([*(future.result() for future in self._pending), last_samples])


def create_fastest_decoder(codec: Codec) -> ParallelDecoder | GraphStream:
    """Return a parallel decoder for a built-in codec, whose receptive field is known exactly."""
    return ParallelDecoder(codec) if codec.info.name in BUILT_IN_CODECS else codec.create_decoder()


def _decode_segment(
    codec: Codec, codes: Ints, repeated_frames: int, is_last: bool = False
) -> Floats:
    """Decode `codes`, without the samples that their first `repeated_frames` have completed."""
    stream = codec.create_decoder()
    samples = stream.process_all(codes) if is_last else stream.push_rows(codes)
    return samples[max(repeated_frames * codec.info.hop - stream.delay_rows, 0) :]
