import json
from pathlib import Path

import pytest

VECTORS = json.loads((Path(__file__).parents[1] / "data" / "advantage-vectors.json").read_text())["methods"]


def vectors(*methods):
    """Runs the test on every case of these methods."""
    cases = [case for method in methods for case in VECTORS[method]]
    return pytest.mark.parametrize(
        ("inputs", "expected"), [pytest.param(c["inputs"], c["expected"], id=c["name"]) for c in cases]
    )


def near(expected):
    return pytest.approx(expected, abs=1e-5)
