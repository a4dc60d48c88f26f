"""Every algorithm gives the results in data/seeded. Its README says how to store others."""

import json

import pytest

from benchmarks.seeded.cases import PINNED, PORTABLE
from benchmarks.seeded.results import differences, run, summarise

TOLERANCE = 5e-3  # with other vector instructions, results differed by up to a tenth of this

pytestmark = pytest.mark.integration


@pytest.mark.parametrize("name", PORTABLE)
def test_it_gives_the_stored_results(name):
    stored = json.loads(PINNED.read_text())[name]
    assert any(part.get("grad_norm") for part in stored.values())
    assert list(differences(stored, summarise(run(PORTABLE[name])), TOLERANCE)) == []
