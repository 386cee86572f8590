"""Decodes the disclosed frames of an excerpt into its samples."""

from collections.abc import Iterator

from edge.audio.files import to_pcm16
from edge.bundle.commitment import Frames
from edge.bundle.records import StreamInfo
from edge.errors import ModelError
from edge.link.modes import get_mode_class
from models_onnx.arrays import Ints
from models_onnx.codecs import catalog
from models_onnx.codecs.gains import GainRemover
from models_onnx.codecs.parallel import create_fastest_decoder
from models_onnx.codecs.runtime import Codec

_FRAMES_PER_BATCH = 500


def load_signed_codec(stream_info: StreamInfo) -> Codec:
    """Return the installed codec that `stream_info` names, if it has the signed hashes.

    Playback tolerates a slightly corrupt hash. An excerpt does not, because only the hashes bind
    its samples to its codes.
    """
    catalog.require_installed(stream_info.codec, stream_info.codec_revision)
    codec = catalog.load_codec(stream_info.codec).with_codebooks(stream_info.codebooks)
    codec_files = get_mode_class(stream_info.mode).codec_files
    for subject, signed_hash, local_hash in (
        ("weights", stream_info.codec_sha256, codec.info.weights_sha256),
        ("files", stream_info.decoding_sha256, codec.compute_decoding_sha256(codec_files)),
    ):
        if signed_hash != local_hash:
            raise ModelError(
                f"the recording was made with other {subject} of codec {codec.info.name} than "
                f"this machine has ({signed_hash[:12]!r}, not {local_hash[:12]!r})",
                hint=catalog.format_install_hint(codec.info.name, stream_info.codec_revision),
            )
    return codec


def iter_pcm_blocks(codec: Codec, frames: Frames) -> Iterator[Ints]:
    """Yield the 16-bit samples of `frames` at their original level, decoded with no context."""
    decoder = create_fastest_decoder(codec)
    gain_remover = GainRemover(codec.info.hop, is_normalized=bool(frames.gains))
    for start_frame in frames.indices[::_FRAMES_PER_BATCH]:
        batch = frames.select_range(range(start_frame, start_frame + _FRAMES_PER_BATCH))
        gain_remover.add_frames(len(batch.codes), batch.gains)
        yield to_pcm16(gain_remover.restore_level(decoder.push_rows(batch.codes)))
    yield to_pcm16(gain_remover.restore_level(decoder.flush_output()))
