import numpy as np
import pytest

from models_onnx.codecs.dequantizer import Dequantizer
from models_onnx.codecs.quantizer import Quantizer


@pytest.mark.parametrize("subspace", [False, True], ids=["as DAC", "as lite"])
def test_dequantizer_sums_projected_codewords(tmp_path, subspace):
    rng = np.random.default_rng(0)
    codebooks, output_projections, biases = (
        rng.normal(size=s) for s in [(4, 16, 3), (4, 3, 6), (4, 6)]
    )
    biases *= not subspace
    embedding = rng.normal(size=(6, 20)) if subspace else np.eye(6)
    input_projections, zero_bias = (output_projections @ embedding), np.zeros((4, 3))
    Quantizer(
        input_projections, zero_bias, codebooks, output_projections @ embedding, biases @ embedding
    ).save_graph(tmp_path)
    graph, latents = Quantizer(
        output_projections, zero_bias, codebooks, output_projections, biases
    ).start_decoder(5)
    graph.save_stream(tmp_path / "decoder.onnx", latents)
    codes = rng.integers(0, 16, (7, 4))
    expected = (
        sum(codebooks[n, codes[:, n]] @ output_projections[n] + biases[n] for n in range(4))
        @ embedding
    )
    np.testing.assert_allclose(Dequantizer(tmp_path, len(embedding.T))(codes), expected, atol=1e-4)
    expected_two_stages = (
        sum(codebooks[n, codes[:, n]] @ output_projections[n] + biases[n] for n in range(2))
        @ embedding
    )
    np.testing.assert_allclose(
        Dequantizer(tmp_path, len(embedding.T))(codes[:, :2]), expected_two_stages, atol=1e-4
    )
