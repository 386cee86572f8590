import numpy as np
import pytest
import torch
from transformers import WhisperFeatureExtractor, WhisperModel

from models_onnx.anonymizer import backbone, whisper
from tests.support.device import load_speech

pytestmark = pytest.mark.slow


@torch.no_grad()
def test_graph_matches_transformers(whisper_base):
    samples, encoder = load_speech(10), WhisperModel.from_pretrained(backbone.REPOSITORY).encoder
    encoder.config.max_source_positions = 500
    encoder.embed_positions = torch.nn.Embedding.from_pretrained(
        encoder.embed_positions.weight[:500]
    )
    encoder.layer_norm = torch.nn.Identity()
    mels = WhisperFeatureExtractor(chunk_length=10)(
        samples, sampling_rate=16000, return_tensors="pt"
    )
    states = encoder(mels.input_features, output_hidden_states=True).hidden_states
    layers = whisper.SPEAKER_LAYERS + whisper.CONTENT_LAYERS
    expected = torch.cat([torch.layer_norm(states[n][0], (512,)) for n in layers], dim=1)
    assert (
        np.abs(np.hstack(backbone.Backbone(1).compute_states(samples)) - expected.numpy()).max()
        < 0.02
    )
