"""Repairing a world, and drafting one from a description."""

import functools
import json
import re

import pytest

from sapwood import InputError, RunError
from sapwood.config.loader import load_recipe
from sapwood.envs.catalog import find_env
from sapwood.evolve import evolve
from sapwood.evolve.worlds.inspection import inspect_world
from sapwood.evolve.worlds.validation import why_not_a_repair
from tests.support import library
from tests.support.faulty_libraries import LOOKING, STRICT, TOO_KIND, VAGUE, quick_keys, world
from tests.support.runs import metrics_of
from tests.support.server import serving


@pytest.fixture
def quick(toy_model):
    return quick_keys(toy_model)


def test_only_a_world_is_repaired(quick, tmp_path):
    with pytest.raises(InputError, match="repairs one world"):
        evolve("echoverse", overrides=quick | {"env.name": "rooms"}, out=tmp_path)


@pytest.mark.integration
def test_rules_repair_a_world_and_training_goes_on_in_it(quick, tmp_path):
    done = evolve("echoverse", overrides=quick | world("Lax", VAGUE, TOO_KIND), out=tmp_path)
    assert [candidate.reason.split()[0] for candidate in done.candidates if candidate.adopted] == [
        "Refuse",
        "Tell",
        "Let",
    ]
    assert inspect_world(load_recipe(done.winner)).depth.faults == ()
    assert not any(key.startswith("set_aside") for line in metrics_of(tmp_path / "run") for key in line)


@pytest.mark.integration
def test_a_fault_that_only_episodes_reach_is_repaired_midway(quick, tmp_path):
    view = "SELECT pages, member FROM books LEFT JOIN loans ON book = books.id WHERE books.id = ?"
    code = f'def look(self, book: int): return self.rows("{view}", book)'
    keys = quick | world("Brittle") | LOOKING
    keys |= {"evolve.every": 1, "evolve.patches": [{"code": code}], "algorithm.tasks_per_step": 1}
    done = evolve("echoverse", overrides=keys, out=tmp_path)
    assert [candidate.problem for candidate in done.candidates] == [
        "It changes the tools, and none is at fault.",
        None,
    ]
    assert ["blamed/tool" in line for line in metrics_of(tmp_path / "run")] == [True, False]
    assert evolve("echoverse", overrides=keys, out=tmp_path, resume=True).candidates == done.candidates


def editing(name, **fields):
    return {"templates": [{"name": name, **fields}]}


WRONG = editing("lend", required=library.LEND.replace(":member", "'Ann'"))
UNSEEN = editing("pages", answer="SELECT 500 + :book")
BLANK = {"sql": "UPDATE books SET pages = NULL WHERE id = 20"}
TOLD = editing("lend", request="Lend {book} to {member}.")


@pytest.mark.parametrize(
    ("fault", "patch", "message"),
    [
        (VAGUE, TOLD, None),
        (WRONG, editing("lend", required=library.LEND), None),
        (BLANK, {"sql": "UPDATE books SET pages = 100 + id"}, None),
        (VAGUE, editing("lend", request="Do lend {book}."), "mends nothing"),
        (VAGUE, TOLD | {"claims": [{"says": "All is well", "holds": "SELECT 1"}]}, "adds no claim"),
        (VAGUE, TOLD | {"sql": "UPDATE books SET pages = 7"}, "which is not at fault"),
        (VAGUE, editing("lend", rows="SELECT 9 AS book, 'Ben' AS member, 1 AS x"), "only leave out rows"),
        (WRONG, editing("lend", solution=["lend {book} Ann"]), "changes `solution`"),
        (WRONG, editing("lend", ignored=["loans"]), "no longer requires"),
        (
            WRONG,
            editing("lend", required=library.LEND, allowed="DELETE FROM loans WHERE id < 3"),
            "lets more",
        ),
        (UNSEEN, editing("pages", answer="SELECT :book"), "gives the answer away"),
        (BLANK, {"sql": "UPDATE books SET pages = 5"}, "The claim 'A loan shows' fails"),
        (BLANK, {"sql": "DELETE FROM books WHERE id > 7"}, "a sound task is lost"),
        (BLANK, {"sql": "DROP TABLE log; CREATE TABLE log (other)"}, "drops the column log.entry"),
    ],
)
def test_a_repair_changes_what_is_at_fault_and_does_no_harm(fault, patch, message):
    problem = why_not_a_repair(
        *(inspected(json.dumps(world("Small", *patches))) for patches in ([fault], [fault, patch]))
    )
    assert message in problem if message else problem is None


def test_a_worlds_first_patch_may_be_a_repair():
    assert (
        why_not_a_repair(*(inspected(json.dumps(world("Vague", *patches))) for patches in ([], [TOLD])))
        is None
    )


@functools.cache
def inspected(keys):
    return inspect_world(load_recipe("echoverse", json.loads(keys)))


def with_writer(keys, reply, out):
    with serving(reply) as server:
        keys = keys | {"evolve.model": {"name": "writer", "url": server.url}, "evolve.frozen": True}
        return evolve("echoverse", overrides=keys, out=out), server.requests


def test_no_repair_stays_while_claims_fail(quick, tmp_path):
    false = {"claims": [{"says": "There are no books", "holds": "SELECT count(*) = 0 FROM books"}]}
    keys = quick | world("Small", VAGUE, false) | {"evolve.frozen": True}
    done = evolve("echoverse", overrides=keys, out=tmp_path)
    assert [candidate.problem for candidate in done.candidates] == ["Only 6 of 7 claims pass, and 95% must."]
    assert done.changes == {}


@pytest.mark.integration
def test_a_repair_may_remove_a_task_that_later_faults_name(quick, tmp_path):
    inspection = inspected(json.dumps(world("Careless")))
    (lax_verifier,) = inspection.visible_faults
    book = inspection.tasks[lax_verifier.tasks[0]].data["values"]["book"]
    blank = {"sql": f"UPDATE books SET pages = NULL WHERE id = {book}"}
    deletion = json.dumps({"sql": f"DELETE FROM books WHERE id = {book}"})

    def writer(request):
        return deletion if "In the first state" in request["messages"][-1]["content"] else ""

    keys = quick | world("Careless", blank) | {"evolve.rounds": 1}
    done, requests = with_writer(keys, writer, tmp_path)

    # The deletion repairs the book's row and its task. The verifier's fault stays, without that task.
    assert [candidate.verdict for candidate in done.candidates] == ["screened_out", "better", "invalid"]
    last_messages = [request["messages"][-1]["content"] for request in requests]
    assert re.findall(r"The (\w+) is at fault", " ".join(last_messages)) == ["data", "verifier"]


@pytest.mark.integration
def test_a_model_repairs_a_tool_and_sees_no_held_out_task(quick, tmp_path):
    replies = iter(["I cannot.", f"For {{book}}: {json.dumps({'code': STRICT})}"])
    keys = quick | world("Forgetful")
    done, requests = with_writer(keys, lambda request: next(replies, ""), tmp_path)
    assert [candidate.verdict for candidate in done.candidates][:2] == ["invalid", "better"]
    env = find_env(load_recipe(done.winner).env)()
    trained, held_out = (
        {t.data["request"] for t in env.tasks() if (t.split == "train") == side} for side in (1, 0)
    )
    assert "def lend(" in json.dumps(requests[-1]) and not any(
        request in str(requests) for request in held_out - trained
    )


@pytest.mark.integration
def test_a_model_drafts_a_world_and_hears_what_is_wrong(quick, tmp_path):
    def writer(request):
        """It copies the example that it is shown, at first without the rule."""
        example = next((m["content"] for m in request["messages"] if m["role"] == "assistant"), "Hello")
        example = example.replace("i < 40", "i < 2")
        return (
            example if "again" in request["messages"][-1]["content"] else example.replace(" AND NOT lent", "")
        )

    keys = quick | {"env.name": "world", "evolve.scenario": "a library"}
    done, requests = with_writer(keys, writer, tmp_path / "a")
    assert re.search("The tool is at fault.*is not refused", requests[-1]["messages"][-1]["content"])
    env = find_env(load_recipe(done.winner).env)()
    assert len(list(env.tasks())) == 2 and env.instructions == "You work at a library."
    with pytest.raises(RunError, match="None of 2 drafts"):
        with_writer(keys | {"evolve.proposals": 2}, lambda request: "{}", tmp_path / "b")
