from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import soundfile
import soxr
from onnx import TensorProto, helper

from edge.audit.corpus import Clip, read_corpus, select_trial_clips
from edge.audit.metrics.evaluator import Evaluator
from edge.audit.metrics.speakers import OnnxEncoder, Resemblyzer
from edge.audit.metrics.speech import compute_word_error_rate
from edge.audit.report.verdict import compute_verdict
from edge.errors import InputError
from tests.support.device import load_speech

pytestmark = pytest.mark.slow


def score_synthetic_corpus(voice_fraction, transcript):
    """Score 12 speakers whose clips are their embeddings, scaled by `voice_fraction`."""
    rng = np.random.default_rng(0)
    voices = rng.normal(size=(12, 64))
    corpus = [
        Clip(f"s{n % 12}", str(n), 3 + voices[n % 12] + 0.3 * rng.normal(size=64), "one two")
        for n in range(96)
    ]
    encoder = SimpleNamespace(
        embed_clips=lambda clips: np.stack([c / np.linalg.norm(c) for c in clips])
    )
    recognizer = SimpleNamespace(
        window_samples=64, transcribe_clips=lambda clips: [transcript] * len(clips)
    )
    rendered = [3 + voice_fraction * (c.samples - 3) + 0.1 * rng.normal(size=64) for c in corpus]
    return Evaluator(corpus, corpus, recognizer, encoder).score_clips(rendered)


def test_unrelated_audio_scores_at_chance():
    scores = score_synthetic_corpus(0, "three four five six")
    assert (scores.outcome, scores.wer.value) == ("chance", 1)
    assert scores.eer.low < scores.eer.value <= scores.eer.high


def test_words_or_voice_alone_count_as_leak():
    assert score_synthetic_corpus(0, "One, ten!").outcome == "leak"
    voice = score_synthetic_corpus(1, "")
    assert (voice.outcome, voice.eer.value, voice.tag) == ("leak", 0, "C")


def test_permutation_test_detects_leak_within_eer_target():
    scores = score_synthetic_corpus(0.008, "")
    assert scores.eer.value > 0.45
    assert scores.outcome == "leak"


def test_word_errors_ignore_case_and_punctuation():
    assert compute_word_error_rate(["DON'T GO", "A B"], ["Don\u2019t go!", ""]) == 0.5


@pytest.mark.parametrize(
    ("control", "default", "unscrambled", "status"),
    [
        ("leak", "chance", "leak", "no-leak-found"),
        ("leak", "leak", "leak", "leak"),
        ("leak", "unclear", "leak", "inconclusive"),
        ("leak", "chance", "chance", "inconclusive"),
        ("chance", "chance", "leak", "inconclusive"),
    ],
)
def test_no_leak_verdict_requires_working_attacks_and_controls(
    control, default, unscrambled, status
):
    outcomes = {"control": control, "default": default, "unscrambled": unscrambled}
    rows = [{"mode": "m", "name": "n", "role": r, "outcome": o} for r, o in outcomes.items()]
    verdict = compute_verdict(rows)
    assert verdict.status == status
    assert ("proves nothing" in verdict.details[-1]) == (unscrambled != "leak")


def test_resemblyzer_discriminates_voices():
    one = load_speech(4.2)
    other = soxr.resample(one, 16000, 24000)
    first, second, third, _ = Resemblyzer().embed_clips(
        [one[:32000], one[32000:], other, one[:100]]
    )
    assert first @ second > first @ third + 0.1


def test_resemblyzer_rejects_unknown_weights(tmp_path, monkeypatch):
    for name in ("resemblyzer-0.1.4.dist-info/METADATA", "resemblyzer/pretrained.pt"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text("Name: resemblyzer\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match="not Resemblyzer's published"):
        Resemblyzer()


@pytest.mark.parametrize(("shape", "size"), [([1, "n"], 1), ([1, "n", 80], 80)])
def test_onnx_encoders_take_samples_or_filterbanks(tmp_path, shape, size):
    graph = helper.make_graph(
        [helper.make_node("ReduceMax", ["x"], ["y"], axes=[1])],
        "encoder",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
    )
    path, opset = tmp_path / "model.onnx", [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opset, ir_version=8), path)
    vectors = OnnxEncoder(path).embed_clips([load_speech(2), load_speech(0.5)])
    assert vectors.shape == (2, size)
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, rtol=1e-5)
    path.write_text("not a model")
    with pytest.raises(InputError, match="as a speaker encoder"):
        OnnxEncoder(path)


def test_corpus_reads_each_transcript_format(tmp_path):
    corpus = tmp_path / "corpus"
    for name, seconds in {"a/1": 3, "a/2": 1, "b/book/3": 31, "b/book/4": 2}.items():
        (corpus / name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(corpus / f"{name}.WAV", np.zeros(8000 * seconds), 8000)
    (corpus / "a/._1.WAV").write_text("macOS metadata")
    (corpus / "a/1.txt").write_text("beside\r\nit", encoding="utf-8-sig")
    (corpus / "b/book/b.trans.txt").write_text("3 CUT SHORT\n4 IN A LIST\n")
    (tmp_path / "manifest.tsv").write_text('path\ttranscript\ncorpus/a/2.WAV\t"above\n')
    clips = read_corpus(corpus)
    assert [clip.transcript for clip in clips] == ["beside it", '"above', "", "IN A LIST"]
    assert [clip.name for clip in select_trial_clips(clips, 1.5)] == ["a/2.WAV", "b/book/4.WAV"]
    with pytest.raises(InputError, match="two speakers"):
        read_corpus(corpus / "a")
