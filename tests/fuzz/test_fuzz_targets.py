"""A short run of every fuzz target, so that none of them stops working unnoticed."""

import subprocess
import sys
from pathlib import Path

import pytest

FUZZ_DIRECTORY = Path(__file__).parent
RUN_COUNT = 400


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.stem for path in FUZZ_DIRECTORY.glob("fuzz_*.py")))
def test_fuzz_target_runs_without_failure(name, tmp_path):
    options = [f"-runs={RUN_COUNT}", "-seed=1", f"-artifact_prefix={tmp_path}/"]
    # libFuzzer reads the peak RSS, which a child inherits from a worker that has run large models.
    # So limit each allocation instead.
    options += ["-rss_limit_mb=0", "-malloc_limit_mb=2048"]
    process = subprocess.run(
        [sys.executable, "-m", f"tests.fuzz.{name}", *options],
        cwd=FUZZ_DIRECTORY.parents[1],
        capture_output=True,
        text=True,
        errors="replace",
        timeout=600,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert f"Done {RUN_COUNT} runs" in process.stderr
