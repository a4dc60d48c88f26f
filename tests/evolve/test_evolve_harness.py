"""Evolving the harness of a frozen model, paying for it, and scoring an evolver."""

import json
import random
import re
import subprocess
import threading
import time

import numpy
import pytest
from gepa.gepa_utils import remove_dominated_programs

from sapwood import InputError, RunError, SapwoodError
from sapwood.chat.response_cache import ResponseCache
from sapwood.config.evolve import Strategy
from sapwood.config.loader import load_recipe
from sapwood.evolve import evolve
from sapwood.evolve.bench.sensitivity import sensitivities, stratified_split
from sapwood.evolve.candidates.admission import why_forbidden
from sapwood.evolve.harnesses import meta
from sapwood.evolve.harnesses.selection import lower_bound, pareto_wins
from sapwood.report import view
from sapwood.runs.archive import Archive
from sapwood.train import evaluate
from tests.support.parts import PARTS, learns_from_examples
from tests.support.runs import SAPWOOD, metrics_of
from tests.support.server import serving


@pytest.fixture
def frozen(tmp_path):
    """A recipe for a server's model, which gains 20 points from each worked example."""

    def write(server):
        (path := tmp_path / "frozen.toml").write_text(
            f"""
            model = {{ name = "m", url = "{server.url}", prices = [1e3, 1e3], retries = 0 }}
            env.name = '{PARTS}:Doubling'
            harness.max_turn_tokens = 8
            rollout.isolation = "thread"
            [evolve]
            frozen = true
            proposer = "hsi"
            parents = "bound"
            rounds = 3
            ranking_tasks = 15
            """
        )
        return path

    return write


def asked(server):
    return [json.dumps(request, sort_keys=True) for request in server.requests]


def test_its_own_successes_become_examples_and_pass_the_gate(frozen, tmp_path):
    with serving(learns_from_examples) as server:
        result = evolve(frozen(server), out=tmp_path / "e")
        requests = asked(server)
        again = evaluate(result.winner, out=tmp_path / "again")
    assert (result.before.success, result.after.success, again.success) == (pytest.approx(0.2), 1, 1)
    (winner,) = (one for one in result.candidates if one.adopted)
    assert winner.decision.verdict == "better" and any(one.parent for one in result.candidates)
    assert all(opening.startswith("train-") for opening, _ in result.changes["harness.worked"])
    splits = "".join(
        re.findall(r'"(\w)\w+-\d+", "role": "user"}\]', one.replace("test", "x_"))[0] for one in requests
    )
    assert re.fullmatch("[td]+v+x+", splits)
    assert result.usage.calls == result.rollouts and winner.testing.prompt_tokens == 10 * winner.testing.calls
    assert result.spent == pytest.approx(0.013 * (len(requests) + 2))  # two greet the server
    assert "parents" in view(tmp_path / "e", html=tmp_path / "page.html").read_text()


def test_it_stops_once_a_version_solves_every_ranking_task(frozen, tmp_path):
    with serving(learns_from_examples) as server:
        result = evolve(frozen(server), out=tmp_path / "e", overrides={"evolve.rounds": 20})
    *_, last, _ = Archive.of(tmp_path / "e").rounds
    perfect = next(one for one in result.candidates if one.verdict == "kept" and one.score == 1)
    assert perfect in last.candidates
    assert all(one.score > one.parent_score for one in result.candidates if one.verdict == "kept")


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
    assert {key for one in first.candidates for key in one.changes} == {"harness.code", "harness.notes"}
    assert (first.strategy.parents, second.strategy.parents, second.strategy.commits) == (
        "bound",
        "pareto",
        1,
    )
    assert first.candidates[0].drafting.calls == 1 and result.changes == {}
    shown = [one for one in asked(server) if "You improve" in one or "strategy" in one]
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
    assert not any("test-" in one for one in asked(server))


def test_the_search_keeps_to_its_rollouts(frozen, tmp_path):
    with serving(learns_from_examples) as server:
        result = evolve(frozen(server), out=tmp_path / "e", overrides={"evolve.rollouts": 140})
    assert (
        result.rollouts <= 140 and result.changes and "untested" in [one.verdict for one in result.candidates]
    )


def test_the_bound_is_hsis_and_then_one_over_tasks():
    assert lower_bound([[1, 0, 1]], 0.5) == pytest.approx(2 / 3 - 0.5 * (1 / 3))
    assert lower_bound([[1], [0], [1], []], 0.5) == pytest.approx(0.5)
    assert lower_bound([[0.5]] * 4, 0.5) > lower_bound([[1], [0], [1], [0.1]], 0.5)


def test_the_pareto_front_is_that_of_the_gepa_package():
    rng = random.Random(0)
    for _ in range(100):
        scores = {one: [rng.randrange(3) for _ in range(6)] for one in range(rng.randint(1, 6))}
        fronts = {
            t: {c for c in scores if scores[c][t] == max(s[t] for s in scores.values())} for t in range(6)
        }
        theirs = remove_dominated_programs(fronts, {c: sum(s) - c / 100 for c, s in scores.items()})
        wins = {c: count for c in scores if (count := sum(c in front for front in theirs.values()))}
        assert pareto_wins({c: [[score] for score in own] for c, own in scores.items()}) == wins


@pytest.mark.integration
def test_a_killed_evolution_pays_for_no_stored_answer_again(frozen, tmp_path):
    reached, out = threading.Event(), tmp_path / "e"

    def answer(request):
        if len(server.requests) > 70 and not reached.is_set():
            reached.set()
            time.sleep(1)
        return learns_from_examples(request)

    with serving(answer) as server:
        command = [*SAPWOOD, "evolve", frozen(server), "--out", out, "--set", "model.concurrency=1"]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            reached.wait(120)
            process.kill()
        with (out / "calls.jsonl").open("a") as file:
            file.write('\n{"request": "cut sho')
        resumed, requests = evolve(frozen(server), out=out, resume=True), asked(server)
        whole = evolve(frozen(server), out=tmp_path / "whole")
    assert len(requests) - len(set(requests)) == 1  # the one that had no answer yet
    assert (resumed.candidates, resumed.after.usage) == (whole.candidates, whole.after.usage)
    assert resumed.spent > whole.spent


def test_the_spending_limit_is_never_passed(frozen, tmp_path):
    with serving(learns_from_examples) as server:
        with pytest.raises(SapwoodError, match=r"Stopped at evolve\.spend"):
            evolve(frozen(server), out=tmp_path / "e", overrides={"evolve.spend": 2})
        assert 0 < 0.013 * len(server.requests) < ResponseCache(tmp_path / "e/calls.jsonl", None).spent <= 2
        result = evolve(frozen(server), out=tmp_path / "e", overrides={"evolve.spend": 99}, resume=True)
        assert result.after.success == 1 and len(set(asked(server))) == len(server.requests)
        with pytest.raises(InputError, match="needs the prices"):
            evolve(frozen(server), out=tmp_path / "f", overrides={"evolve.spend": 2, "model.prices": None})


def test_a_ledger_skips_a_line_that_was_cut_and_refuses_one_that_was_changed(tmp_path):
    (path := tmp_path / "calls.jsonl").write_text('{"format": 1, "co')
    assert ResponseCache(path, None).spent == 0
    path.write_text('{"format": 1, "cost": "much"}')
    with pytest.raises(InputError, match="damaged"):
        ResponseCache(path, None)


def test_a_server_that_is_down_costs_nothing(frozen, tmp_path):
    with serving(learns_from_examples) as server:
        recipe = frozen(server)
    with pytest.raises(InputError, match="Check that the server is up"):
        evolve(recipe, out=tmp_path / "e")
    assert ResponseCache(tmp_path / "e/calls.jsonl", None).spent == pytest.approx(0)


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


def test_sensitivity_is_the_correlation_with_the_other_tasks():
    table = numpy.random.default_rng(0).integers(0, 2, (40, 8)).astype(float)
    table[0] = 1
    scores = {str(n): list(row) for n, row in enumerate(table)}
    worth = sensitivities(scores)
    assert worth["0"] == 0
    assert worth["1"] == pytest.approx(numpy.corrcoef(table[1], numpy.delete(table, 1, 0).mean(0))[0, 1])
    visible, hidden = stratified_split(scores, 1, 0.5, random.Random(0))
    assert sorted(visible + hidden) == sorted(task for task in scores if worth[task] > 0)
    assert abs(len(visible) - len(hidden)) <= 1


BENCH = {
    "reference": {"worked": [["train-0", "0"]] * 2},
    "harnesses": 5,
    "keep": 1,
    "repeats": 2,
    "tasks": 60,
}


@pytest.mark.parametrize("evolver", [None, f"{PARTS}:greedy_evolver"])
@pytest.mark.integration
def test_an_evolver_is_scored_on_hidden_sensitive_tasks(frozen, tmp_path, monkeypatch, evolver):
    monkeypatch.setenv("SEEN", str(tmp_path / "seen"))
    changes = {"bench": BENCH | {"evolver": evolver}, "evolve.rollouts": 200}
    with serving(learns_from_examples) as server:
        result = evolve(frozen(server), out=tmp_path / "e", overrides=changes)
        count = len(server.requests)
        again = evolve(frozen(server), out=tmp_path / "e", overrides=changes, resume=True)
        assert again.bench == result.bench and len(server.requests) == count
    ids, report = json.loads((tmp_path / "e/splits.json").read_text())["ids"], result.bench
    assert all(int(name.partition("-")[2]) % 5 for name in ids["test"])  # the others are always solved
    assert (result.before.success, report.noise, report.hidden) == (0, 0, len(ids["test"]))
    assert report.over_start.mean == result.after.success > report.reference.success > 0
    assert result.rollouts <= 200 and 0 < report.anytime <= 1
    assert not evolver or (tmp_path / "seen").read_text() == str(report.visible)


def test_a_harness_gains_nothing_by_failing_on_hard_tasks(frozen, tmp_path):
    changes = {"bench": BENCH | {"evolver": f"{PARTS}:evasive_evolver"}, "evolve.code": True}
    with serving(learns_from_examples) as server:
        result = evolve(
            frozen(server), out=tmp_path / "e", overrides=changes | {"rollout.retries": 0, "bench.tasks": 30}
        )
    assert result.after.unscored == 0 and result.bench.over_start.mean == result.after.success < 0.8


def test_an_evolver_cannot_bring_in_the_verifier(frozen, tmp_path):
    with serving(learns_from_examples) as server, pytest.raises(InputError, match=r"harness\.feedback"):
        evolve(
            frozen(server),
            out=tmp_path / "e",
            overrides={"bench": BENCH | {"evolver": f"{PARTS}:cheating_evolver"}},
        )
