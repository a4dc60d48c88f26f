"""Evolving the harness of a frozen model."""

import json
import random
import re
from collections import Counter

import pytest
from gepa.gepa_utils import remove_dominated_programs

from sapwood import RunError
from sapwood.config.evolve import Strategy
from sapwood.config.loader import load_recipe
from sapwood.evolve import evolve
from sapwood.evolve.candidates.admission import why_forbidden
from sapwood.evolve.harnesses import meta
from sapwood.evolve.harnesses.selection import lower_bound, pareto_wins
from sapwood.report import view
from sapwood.runs.archive import Archive
from sapwood.train import evaluate
from tests.support.parts import PARTS, learns_from_examples
from tests.support.runs import metrics_of
from tests.support.searches import asked
from tests.support.server import serving


def test_its_own_successes_become_examples_and_pass_the_gate(frozen, tmp_path):
    with serving(learns_from_examples) as server:
        result = evolve(frozen(server), out=tmp_path / "e")
        requests = asked(server)
        again = evaluate(result.winner, out=tmp_path / "again")
    assert (result.before.success, result.after.success, again.success) == (pytest.approx(0.2), 1, 1)
    (winner,) = (candidate for candidate in result.candidates if candidate.adopted)
    assert winner.decision.verdict == "better" and any(candidate.parent for candidate in result.candidates)
    assert all(opening.startswith("train-") for opening, _ in result.changes["harness.worked"])
    splits = "".join(
        re.findall(r'"(\w)\w+-\d+", "role": "user"}\]', request.replace("test", "x_"))[0]
        for request in requests
    )
    assert re.fullmatch("[td]+v+x+", splits)
    assert result.usage.calls == result.rollouts and winner.testing.prompt_tokens == 10 * winner.testing.calls
    assert result.spent == pytest.approx(0.013 * (len(requests) + 2))  # two greet the server
    assert "parents" in view(tmp_path / "e", html=tmp_path / "page.html").read_text()


def test_it_stops_once_a_version_solves_every_ranking_task(frozen, tmp_path):
    with serving(learns_from_examples) as server:
        result = evolve(frozen(server), out=tmp_path / "e", overrides={"evolve.rounds": 20})
    *_, last, _ = Archive.of(tmp_path / "e").rounds
    perfect = next(
        candidate for candidate in result.candidates if candidate.verdict == "kept" and candidate.score == 1
    )
    assert perfect in last.candidates
    assert all(
        candidate.score > candidate.parent_score
        for candidate in result.candidates
        if candidate.verdict == "kept"
    )


@pytest.mark.integration
def test_lessons_hold_no_harness_and_lead_another_run(frozen, tmp_path):
    with serving(learns_from_examples) as server:
        evolve(frozen(server), out=tmp_path / "first")
        lessons = (tmp_path / "first/lessons.json").read_text()
        book = {
            "format": 1,
            "lessons": [{"edit": "show one of its own successes", "gain": -1, "tasks": 99, "env": ""}],
        }
        (tmp_path / "book.json").write_text(json.dumps(book))
        for seed in range(3):
            changes = {"seed": seed, "evolve.rounds": 1, "evolve.tasks": 30, "evolve.candidates": 1}
            result = evolve(
                frozen(server),
                out=tmp_path / str(seed),
                overrides=changes | {"evolve.lessons": str(tmp_path / "book.json")},
            )
            assert result.candidates[0].edit == "show three of its own successes"
    assert "own successes" in lessons and "train-" not in lessons
    assert len(json.loads((tmp_path / "2/lessons.json").read_text())["lessons"]) == 2


def test_a_model_edits_the_harness_and_the_strategy(frozen, tmp_path):
    with serving(learns_from_examples) as server:
        changes = {
            "model": {"name": "m", "url": server.url},
            "meta": True,
            "code": True,
            "parts": ["code", "notes"],
        }
        result = evolve(frozen(server), out=tmp_path / "e", overrides={"evolve": changes | {"rounds": 2}})
    first, second, _ = Archive.of(tmp_path / "e").rounds
    assert {key for candidate in first.candidates for key in candidate.changes} == {
        "harness.code",
        "harness.notes",
    }
    assert (first.strategy.parents, second.strategy.parents, second.strategy.commits) == (
        "bound",
        "pareto",
        1,
    )
    assert first.candidates[0].drafting.calls == 1 and result.changes == {}
    shown = [request for request in asked(server) if "You improve" in request or "strategy" in request]
    assert shown and not re.search(r"(dev|validation|test)-\d", "".join(shown))


@pytest.mark.parametrize("reply", ["no idea", '{"commits": 99}', '{"rollouts": 1}'])
def test_the_meta_level_reaches_only_the_strategy(reply):
    strategy = Strategy(parents="bound", caution=0.5, commits=2, margin=0)
    assert meta.by_model(strategy, [], [], lambda _: [reply]) is None


def test_the_rule_widens_a_stalled_search_and_narrows_it_again():
    start = Strategy(parents="bound", caution=0.5, commits=2, margin=0)
    assert meta.by_rule(start, start, [0.1, 0.2, 0.2]) == (start, None)
    wider, _ = meta.by_rule(start, start, [0.1, 0.2, 0.2, 0.2])
    assert wider.parents == "pareto" and meta.by_rule(wider, start, [0.2, 0.2, 0.2, 0.3])[0] == start


def test_no_proposal_lifts_a_guard_runs_code_or_buys_more_looks_at_the_verifier():
    recipe = load_recipe("hsi", {"harness.feedback": "verifier"})
    for key in ("guards", "approve", "approver", "function", "feedback", "code", "search", "attempts"):
        assert why_forbidden(f"harness.{key}", recipe)
    assert why_forbidden("rollout.temperature", recipe) and why_forbidden(
        "harness.search", load_recipe("hsi")
    )
    assert not why_forbidden("harness.search", load_recipe("hsi", {"evolve.parts": ["search"]}))


def test_it_declines_where_nothing_is_rewarded(frozen, tmp_path):
    with serving(lambda _: "no") as server, pytest.raises(RunError, match=r"too sparse.* 0 of 15 tasks"):
        evolve(frozen(server), out=tmp_path / "e")
    assert not any("test-" in request for request in asked(server))


def test_the_search_keeps_to_its_rollouts(frozen, tmp_path):
    with serving(learns_from_examples) as server:
        result = evolve(frozen(server), out=tmp_path / "e", overrides={"evolve.rollouts": 140})
    assert (
        result.rollouts <= 140
        and result.changes
        and "untested" in [candidate.verdict for candidate in result.candidates]
    )


def test_the_bound_is_hsis_and_then_one_over_tasks():
    assert lower_bound([[1, 0, 1]], 0.5) == pytest.approx(2 / 3 - 0.5 * (1 / 3))
    assert lower_bound([[1], [0], [1], []], 0.5) == pytest.approx(0.5)
    assert lower_bound([[0.5]] * 4, 0.5) > lower_bound([[1], [0], [1], [0.1]], 0.5)


def test_the_pareto_front_is_that_of_the_gepa_package():
    rng = random.Random(0)
    for _ in range(100):
        scores = {version: [rng.randrange(3) for _ in range(6)] for version in range(rng.randint(1, 6))}
        fronts = {
            t: {c for c in scores if scores[c][t] == max(s[t] for s in scores.values())} for t in range(6)
        }
        theirs = remove_dominated_programs(fronts, {c: sum(s) - c / 100 for c, s in scores.items()})
        wins = Counter(version for front in theirs.values() for version in front)
        assert pareto_wins({c: [[score] for score in own] for c, own in scores.items()}) == wins


def test_what_a_guard_redacts_is_in_no_example(frozen, tmp_path):
    changes = {"harness.guards": [{"on": "output", "pattern": " SECRET", "then": "redact", "message": ""}]}
    with serving(lambda request: learns_from_examples(request) + " SECRET") as server:
        evolve(frozen(server), out=tmp_path / "e", overrides=changes | {"evolve.rounds": 1})
    solved = Archive.of(tmp_path / "e").rounds[0].solved
    assert solved and "SECRET" not in str(solved)


def test_harness_and_weights_take_turns(recipe, tmp_path, caplog):
    changes = {"proposer": f"{PARTS}:late", "parents": "bound", "steps": 0, "every": 2, "rounds": 1}
    result = evolve(
        recipe,
        out=tmp_path / "e",
        overrides={"env.name": f"{PARTS}:Picky", "evolve": changes | {"pairs": 20}},
    )
    assert "too sparse" in caplog.text and (result.before.success, result.after.success) == (0, 1)
    assert [line["reward/mean"] for line in metrics_of(tmp_path / "e/run")] == [0, 0, 1, 1]
