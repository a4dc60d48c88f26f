"""The plugin behind `.ci/test`, on a suite of its own."""

import os
import subprocess
import sys
from pathlib import Path

SUITE = """
import os, pytest
def test_plain(): pass
def test_gpu(): pytest.skip("needs a CUDA GPU")
@pytest.mark.parametrize("text", ["a::b [c]\\n"])
def test_optional(text):
    if not os.environ.get("HAS_PROGRAM"): pytest.skip("needs a program")
"""


def test_skipped_tests_run_again_and_then_may_skip_only_for_a_gpu(tmp_path):
    (tmp_path / "test_suite.py").write_text(SUITE)

    def run(option, **variables):
        variables = {"SAPWOOD_TEST_ALL": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **variables}
        variables["PYTHONPATH"] = str(Path(__file__).parents[1])
        command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.support.skips", f"{option}=skipped"]
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True
        )
        return done.returncode, done.stdout.splitlines()[-1].partition(" in ")[0]

    assert run("--write-skipped") == (0, "1 passed, 2 skipped")
    assert run("--only-skipped", SAPWOOD_TEST_ALL="1", HAS_PROGRAM="1") == (0, "1 passed, 1 skipped")
    assert run("--only-skipped", SAPWOOD_TEST_ALL="1") == (1, "2 skipped")
