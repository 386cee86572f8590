"""A cache of codecs by name. Loading a codec takes longer than playing a short bundle."""

from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from models_onnx.codecs.dequantizer import Dequantizer
    from models_onnx.codecs.runtime import Codec


class CodecCache:
    """Its `get_codec` and `get_dequantizer` load the model of each name on first use."""

    def __init__(self) -> None:
        self.get_codec = cache(self._load_codec)
        self.get_dequantizer = cache(self._load_dequantizer)

    def _load_codec(self, name: str) -> "Codec":
        from models_onnx.codecs import catalog

        return catalog.load_codec(name)

    def _load_dequantizer(self, name: str) -> "Dequantizer":
        from models_onnx.codecs import catalog
        from models_onnx.codecs.dequantizer import Dequantizer

        return Dequantizer(
            catalog.get_codec_directories()[name], self.get_codec(name).info.latent_size
        )
