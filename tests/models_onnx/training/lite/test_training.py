import numpy as np
import pytest
import soundfile
import torch
from safetensors.torch import load_file, save_file

from models_onnx.codecs.runtime import Codec
from models_onnx.training.common import corpus
from models_onnx.training.common.muon import Muon
from models_onnx.training.lite.augment import BatchGenerator
from models_onnx.training.lite.export import export_codec
from models_onnx.training.lite.losses import ReconstructionLosses
from models_onnx.training.lite.network import LiteModel
from models_onnx.training.lite.train import Trainer, train_codec
from tests.models_onnx.streams import SPEECH, run_stream
from tests.models_onnx.training.checks import assert_all_parameters_changed, assert_loss_decreases

pytestmark = pytest.mark.slow


@pytest.fixture
def corpus_directory(tmp_path):
    names = [
        "train/a/1",
        "train/b/1",
        "languages/1",
        "languages/2",
        "music/1",
        "music/2",
        "noise/1",
    ]
    for index, name in enumerate(names):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(tmp_path / f"{name}.wav", SPEECH[: 40000 + index], 16000)
    return tmp_path


def test_held_out_audio_is_disjoint_from_training_audio(corpus_directory):
    def get_clip_lengths(held_out):
        music = corpus.read_alternate_clips(corpus_directory / "music", held_out=held_out)
        return [
            len(clip) for clip in corpus.read_speech(corpus_directory, held_out=held_out) + music
        ]

    assert (get_clip_lengths(False), get_clip_lengths(True)) == ([40001, 40004], [40000, 40005])
    halves = corpus.read_noise(corpus_directory, held_out=False) + corpus.read_noise(
        corpus_directory, held_out=True
    )
    assert np.array_equal(np.concatenate(halves), SPEECH[:40006])


@torch.no_grad()
def test_trained_model_matches_exported_graphs(corpus_directory):
    weights = corpus_directory / "weights.safetensors"
    initial_model, initial_path = LiteModel(), corpus_directory / "initial.safetensors"
    save_file(initial_model.state_dict(), initial_path)
    with torch.enable_grad():
        # The first warmup step divides this learning rate by 200.
        train_codec(
            corpus_directory, weights, 0.1, 2, peak_learning_rate=0.4, checkpoint_path=initial_path
        )
    assert_all_parameters_changed(initial_model, load_file(weights))
    export_codec(weights, [SPEECH], corpus_directory / "codec")
    codec = Codec(corpus_directory / "codec").with_bit_rate(12)
    model = LiteModel().eval()
    audio = SPEECH[: 83 * 320]
    model.load_state_dict(load_file(weights))
    quantized = model.quantizer(model.encoder(torch.from_numpy(audio)[None]), torch.tensor([24]))
    codes, expected = quantized.codes[:24].T.numpy(), model.decoder(quantized.latents)[0][0].numpy()
    assert (
        np.mean(codec.quantize_latents(run_stream(codec.create_encoder(), audio)) == codes) > 0.97
    )
    assert (
        np.abs(run_stream(codec.create_decoder(), codes) - expected).max()
        < 1e-3 * np.abs(expected).max()
    )


def test_training_steps_reduce_loss(corpus_directory):
    torch.manual_seed(0)
    trainer = Trainer(BatchGenerator(corpus_directory, 1, torch.device("cpu")))
    trainer.model.eval()  # This avoids bfloat16, which many CPUs emulate slowly.
    audio, level = trainer.batches.draw_batch()
    assert_loss_decreases(
        trainer.loop, lambda: trainer.compute_losses(audio, level, torch.tensor([24]))[0]
    )


def test_losses_increase_with_noise():
    audio = torch.from_numpy(SPEECH / SPEECH.std())[None]
    noise = torch.randn(audio.shape, generator=torch.Generator().manual_seed(0))
    clean, low_noise, high_noise = (
        ReconstructionLosses()(audio + gain * noise, audio) for gain in (0, 0.1, 1)
    )
    assert all(clean[name] < 0.002 < low_noise[name] < high_noise[name] for name in clean)


def test_muon_matches_pytorch():
    torch.manual_seed(0)
    actual = [torch.randn(shape) for shape in [(8, 20), (20, 8), (8, 20)]]
    expected = [matrix.clone() for matrix in actual]
    optimizers = (
        Muon(actual, torch.tensor(0.1), weight_decay=0.1),
        torch.optim.Muon(expected, lr=0.1, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
    )
    for _ in range(3):
        for matrix_a, matrix_b in zip(actual, expected, strict=True):
            matrix_a.grad = matrix_b.grad = torch.randn_like(matrix_a)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(actual, expected, atol=0.01, rtol=0)
