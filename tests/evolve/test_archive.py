"""What a search relies on in its archive: the order of winners, and the formats that open."""

import json

import pytest

from sapwood import InputError
from sapwood.config.loader import load_recipe
from sapwood.runs.archive import Archive, Candidate, Round


def test_winners_are_applied_in_the_order_in_which_they_were_tested():
    lineage = [{"algorithm.kl": 0.01}, {"algorithm.name": "signbalance"}]
    adopted = [Candidate(n + 1, n, "", changes, "better", adopted=True) for n, changes in enumerate(lineage)]
    archive = Archive(1, 0, rounds=[Round(0, 1, winner.parent, [], 0, 0, [winner]) for winner in adopted])
    assert [
        archive.applied_to(load_recipe("quickstart"), before).algorithm.kl for before in (adopted[-1], None)
    ] == [
        0.01,
        0,
    ]


def test_an_archive_of_a_later_format_is_refused(tmp_path):
    (tmp_path / "archive.json").write_text('{"format": 3}')
    with pytest.raises(InputError, match="Upgrade Sapwood"):
        Archive.of(tmp_path)


def test_an_archive_of_format_1_opens_with_its_winner_and_is_saved_as_format_2(tmp_path):
    decision = {"verdict": "better", "gain": 0.2, "interval": [0.1, 0.3], "pairs": 6}
    candidate = {"id": 1, "parent": 0, "reason": "", "changes": {"seed": 1}, "verdict": "better"}
    drafted = {"step": 0, "steps": 3, "parent": 0, "findings": [], "success": 0.1, "rollouts": 32}
    drafted["candidates"] = [candidate | {"decision": decision, "adopted": True}]
    sheets = {"1 from 0 for 3": {"scores": [[1.0, None]], "rollouts": 2}}
    stored = {"format": 1, "own_layers": 0, "rounds": [drafted], "sheets": sheets}
    (tmp_path / "archive.json").write_text(json.dumps(stored))
    Archive.of(tmp_path).save(tmp_path)
    archive = Archive.of(tmp_path)
    assert (archive.format, archive.changes, archive.rollouts) == (2, {"seed": 1}, 34)
    assert archive.candidates[0].decision.measure == "success"
