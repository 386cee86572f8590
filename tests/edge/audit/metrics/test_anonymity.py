import pytest

from edge.audit.metrics.anonymity import AA, OA, ROLE, assess_anonymity
from edge.audit.report.verdict import compute_verdict
from edge.audit.rows import PLAYBACK

pytestmark = pytest.mark.slow


def make_rows(oa=0.45, oa_reversed=0.5, aa=0.3, wer=0.14):
    metrics = {PLAYBACK: (0, 0.5, 0.1), OA: (oa, oa_reversed, wer), AA: (aa, 0.5, wer)}
    return [
        {"role": ROLE, "name": name, "eer": {"value": e}, "eer_reversed": r, "wer": {"value": w}}
        for name, (e, r, w) in metrics.items()
    ]


@pytest.mark.parametrize(
    "overrides", [{"oa": 0.39}, {"oa_reversed": 0.39}, {"aa": 0.24}, {"wer": 0.16}]
)
def test_each_missed_target_fails_assessment(overrides):
    assert assess_anonymity(make_rows())["targets_met"]
    assert not assess_anonymity(make_rows(**overrides))["targets_met"]


def test_attack_and_anonymity_results_are_independent():
    assert compute_verdict(make_rows()).status == "inconclusive"
    assert assess_anonymity([{"role": "control", "name": PLAYBACK}]) is None
