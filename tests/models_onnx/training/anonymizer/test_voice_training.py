import numpy as np
import pytest
import soundfile
import torch
from safetensors.torch import load_file, save_file

from models_onnx.anonymizer.frames import HOP_SAMPLES
from models_onnx.anonymizer.pitch import synthesize_pulses
from models_onnx.anonymizer.runtime import SYNTHESIZER_FILENAME, Anonymizer
from models_onnx.graphs.streaming import GraphStream, open_session
from models_onnx.training.anonymizer import network as net
from models_onnx.training.anonymizer.examples import TrainingFrames
from models_onnx.training.anonymizer.export import compute_minimum_phase, export_anonymizer
from models_onnx.training.anonymizer.prepare import prepare_examples
from models_onnx.training.anonymizer.train import Trainer, draw_crops, train_anonymizer
from models_onnx.training.common.blocks import STEP_SAMPLES, WINDOW_SAMPLES, compute_stft
from tests.models_onnx.training.checks import assert_all_parameters_changed, assert_loss_decreases
from tests.support.device import load_speech

pytestmark = pytest.mark.slow


def test_minimum_phase_matches_resonator():
    response = 1 / np.fft.rfft([1, -1.5, 0.8], WINDOW_SAMPLES)
    assert np.allclose(compute_minimum_phase(np.log(np.abs(response))[None]), np.angle(response))


def test_training_updates_weights_and_export_matches_network(tmp_path, whisper_base):
    names = ["train/a/1", "train/b/1", "train/c/1", "music/1", "noise/1"]
    for index, name in enumerate(names):
        (tmp_path / name).parent.mkdir(parents=True)
        soundfile.write(tmp_path / f"{name}.wav", load_speech(5), 15000 + 1000 * index)
    examples, weights = tmp_path / "examples", tmp_path / "weights.safetensors"
    prepare_examples(tmp_path, examples, augmentation_count=2, silence_seconds=3)
    trainer, initial_path = Trainer(examples, 2), tmp_path / "initial.safetensors"
    save_file(trainer.model.state_dict(), initial_path)
    # The first warmup step divides this learning rate by 200.
    train_anonymizer(
        examples, weights, 0.1, 2, peak_learning_rate=0.4, checkpoint_path=initial_path
    )
    assert_all_parameters_changed(trainer.model, load_file(weights))
    batch = draw_crops(trainer.training_examples, 2, np.random.default_rng(0))
    assert_loss_decreases(trainer.loop, lambda: trainer.compute_losses(*batch, 0))
    export_anonymizer(examples, weights, tmp_path / "out")

    model = net.VoiceConverter().requires_grad_(False).eval()
    pool = Anonymizer(tmp_path / "out").pool
    model.load_state_dict(load_file(weights))
    frames = TrainingFrames.from_file(examples / "held-out/speaker-0.safetensors", pool)
    content, log_hertz = frames.content[:, 0].float(), frames.log_hertz
    pulse_train = torch.from_numpy(synthesize_pulses(log_hertz.numpy())[0]).float()
    noise = torch.randn(len(pulse_train))
    rows = [
        content,
        log_hertz[:, None],
        frames.voice,
        pulse_train.view(-1, HOP_SAMPLES),
        noise.view(-1, HOP_SAMPLES),
    ]
    stream = GraphStream(open_session(tmp_path / "out" / SYNTHESIZER_FILENAME, 1), np.float32)
    actual = stream.process_all(torch.cat(rows, dim=1).numpy())

    outputs = model.synthesiser(model.units(content[None]), log_hertz[None], frames.voice[None])
    knots, periodic = outputs[0][0].numpy(), outputs[1].sigmoid().numpy().T * net.PERIODIC_FRACTION
    source = periodic**0.5 * compute_stft(pulse_train).numpy()
    source += (1 - periodic) ** 0.5 * compute_stft(noise).numpy()
    response = np.exp(
        knots @ net.KNOT_INTERPOLATION + 1j * compute_minimum_phase(knots @ net.KNOT_INTERPOLATION)
    )
    expected = np.zeros(len(pulse_train) + WINDOW_SAMPLES)
    for step, segment in enumerate(np.fft.irfft(source * response)):
        expected[step * STEP_SAMPLES :][:WINDOW_SAMPLES] += (
            segment * torch.hann_window(WINDOW_SAMPLES).numpy() * 8 / 9
        )
    assert (
        np.abs(actual - expected[STEP_SAMPLES:][: len(pulse_train)]).max()
        < 2e-3 * np.abs(expected).max()
    )
