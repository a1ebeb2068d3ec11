"""The GPU benchmark, shrunk for the CPU, so that it works on the day that there is a GPU."""

import re
from pathlib import Path

import pytest
from helpers import ROOT, launch

pytestmark = pytest.mark.slow
SCRIPT = ROOT / "tests/bench/gpu.py"


def test_each_kind_of_job_gives_a_result():
    """The next test has DPO."""
    output = launch("--small --only tests learning readme sft grpo episodes", script=SCRIPT, timeout=600)
    assert "1 skipped" in output and re.search(r"readme: \d+ s in all", output)
    for kind in ("sft", "grpo"):
        assert re.search(rf"{kind} nanorl: .* tokens/s.*\n +busy for", output), output
        assert re.search(rf"{kind} peer: .* Speed-up", output), output
    assert re.search(r"episodes nanorl: .* tokens/s", output), output
    assert re.search(r"learning: reward 0\.0\d at step 1, (0\.[6-9]|1\.0)\d at 60\n", output), output
    ours, theirs = map(float, re.findall(r"(?m)^sft .* first loss (\d+\.\d+)", output))
    assert ours == pytest.approx(theirs, abs=0.01)


def test_a_job_that_crashes_prints_its_error_and_the_rest_go_on():
    Path("trl.py").write_text("raise ImportError('no peer today')")
    Path("shadowed.py").write_text(
        "import os, runpy, sys\n"
        f"os.environ['PYTHONPATH'], sys.path[0] = os.getcwd(), {str(SCRIPT.parent)!r}\n"
        f"runpy.run_path({str(SCRIPT)!r}, run_name='__main__')"
    )
    output = launch("--small --only sft dpo", script=Path("shadowed.py"), code=1)
    assert re.search(r"sft peer: FAILED.*no peer today.*dpo nanorl: [\d,]+ tokens/s", output, re.DOTALL)


def test_the_benchmark_stops_at_its_deadline():
    output = launch("--small --only sft --seconds 1", script=SCRIPT, code=1, timeout=60)
    assert "sft nanorl: OUT OF TIME" in output and "tokens/s" not in output
