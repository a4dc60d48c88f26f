"""Patches, the plan that sets suspect tasks aside, and repairs."""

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
from sapwood.runs.folder import RunFolder
from sapwood.train import train
from tests.support import library
from tests.support.chat import play_moves
from tests.support.runs import metrics_of
from tests.support.server import serving

LAX = """
def lend(self, book: int, member: str):
    self.rows("INSERT INTO loans (book, member) VALUES (?, ?)", book, member)
"""
STRICT = f"""{LAX}    if _count(self, book) > 1:
        raise ValueError("It is lent.")

def _count(self, book):
    return len(self.rows("SELECT 1 FROM loans WHERE book = ?", book))
"""
WORLDS = """
from dataclasses import replace
from sapwood import tool
from tests.support.library import Library

class Small(Library):
    templates = [replace(one, most=3) for one in Library.templates]

class Lax(Small):
    @tool
    def lend(self, book: int, member: str) -> None:
        self.rows("INSERT INTO loans (book, member) VALUES (?, ?)", book, member)

class Lending(Library):
    templates, claims = [replace(Library.templates[1], most=3)], Library.claims[:4]

class Vague(Lending):
    templates = [replace(Lending.templates[0], request="Lend {book}.")]

class Forgetful(Lending):
    claims = Library.claims[2:4]

    @tool
    def lend(self, book: int, member: str) -> None:
        super().lend(book, "Ann")

class Brittle(Lending):
    templates, claims = [replace(Library.templates[1], most=6)], Library.claims[4:5]

    @tool
    def look(self, book: int) -> str:
        return 1 / (book - 99) and super().look(book)

    def allowed_actions(self):
        return ["look 99"]
"""
VAGUE = {"templates": [{"name": "lend", "request": "Lend {book}."}]}
LOOKING = {"harness.allowed_actions": True, "harness.tool_format": "line", "harness.max_turn_tokens": 16}
TOO_KIND = {"templates": [{"name": "return", "ignored": ["loans"]}]}


@pytest.fixture(scope="module")
def worlds(tmp_path_factory):
    path = tmp_path_factory.mktemp("worlds") / "worlds.py"
    path.write_text(WORLDS)
    return lambda name, *patches: {"env.name": f"{path}:{name}", "env.patches": list(patches)}


@pytest.fixture(scope="module")
def quick(toy_model):
    keys = {"model.name": str(toy_model), "steps": 2, "eval.tasks": 2, "doctor.live": False}
    return keys | {"harness.max_turns": 1, "harness.max_turn_tokens": 4, "algorithm.group_size": 2}


def patched(*patches, moves):
    return play_moves(f"{library.__file__}:Library", moves, env__patches=list(patches))


def test_a_patchs_tool_runs_in_the_sandbox_on_the_episodes_state(tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("key")
    code = f'''{STRICT}
def peek(self, path: str = {str(secret)!r}):
    """Read a file."""
    return open(path).read()

def quit(self):
    self.rows("DELETE FROM loans")
    raise SystemExit
'''
    done = patched({"code": code}, moves=["lend 9 Ben", "lend 9 Cem", "peek", "quit", "look 9"])
    assert [one.status for one in done.exchanges] == ["ok", "invalid", "tool_error", "tool_error", "ok"]
    assert "FileNotFoundError" in done.exchanges[2].results[0] and "Ben" in done.exchanges[4].results[0]


@pytest.mark.parametrize(
    ("patch", "message"),
    [
        ({"code": "def lend(:"}, "is no Python"),
        ({"code": "x = 1"}, "has no tool"),
        ({"code": "def lend(self, book): pass"}, "one of the types"),
        ({"code": "def verify(self): pass"}, "`verify` of its own"),
        ({"sql": "VACUUM INTO 'copy.db'"}, "In a patch, `sql` fails"),
        ({"sql": "PRAGMA hard_heap_limit = 1"}, "not authorized"),
        ({"sql": "UPDATE books SET pages = date('now')"}, "differs each time"),
        ({"enforce": ["A book is lent onc"]}, "Did you mean A book is lent once"),
        ({"templates": [{"name": "lent", "most": 1}]}, "Did you mean lend"),
        ({"claims": [{"says": "A loan shows", "holds": "SELECT 1"}]}, "twice"),
        ({"template": []}, "template"),
    ],
)
def test_a_bad_patch_is_named(patch, message):
    with pytest.raises(InputError, match=message):
        patched(patch, moves=[])


def test_only_a_world_is_patched_tested_or_repaired(quick, tmp_path):
    with pytest.raises(InputError, match="is none"):
        find_env(load_recipe("rooms", {"env.patches": [VAGUE]}).env)
    with pytest.raises(InputError, match="tests a world"):
        train("echoverse", overrides=quick | {"env.name": "rooms"}, out=tmp_path / "a")
    with pytest.raises(InputError, match="repairs one world"):
        evolve("echoverse", overrides=quick | {"env.name": "rooms"}, out=tmp_path / "b")


def test_training_sets_a_suspect_task_aside(worlds, quick, tmp_path):
    train(
        "echoverse", overrides=quick | worlds("Small", VAGUE) | {"algorithm.tasks_per_step": 8}, out=tmp_path
    )
    played = {
        episode.task.data["template"] for step in (1, 2) for episode in RunFolder(tmp_path).episodes(step)
    }
    assert len(played) > 1 and "lend" not in played
    assert all(line["set_aside/task_text"] > 0 and line["blamed/agent"] == 1 for line in metrics_of(tmp_path))


def test_an_episode_that_breaks_a_tool_teaches_nothing_and_its_task_stays_aside(worlds, quick, tmp_path):
    keys = quick | worlds("Brittle") | LOOKING | {"algorithm.tasks_per_step": 2}
    train("echoverse", overrides=keys | {"steps": 1}, out=tmp_path)
    train("echoverse", overrides=keys | {"steps": 6}, out=tmp_path, resume=True)
    aside = [line["set_aside/tool"] for line in metrics_of(tmp_path)]
    assert aside[:2] == [2, 4] and aside != sorted(aside)  # when none was left, they came back
    lines = metrics_of(tmp_path)
    assert all(line["blamed/tool"] == 1 and not line["grad_norm"] for line in lines)


def test_a_run_stops_if_every_task_has_a_fault(worlds, quick, tmp_path):
    with pytest.raises(RunError, match="Every task"):
        train("echoverse", overrides=quick | worlds("Vague"), out=tmp_path)


@pytest.mark.integration
def test_rules_repair_a_world_and_training_goes_on_in_it(worlds, quick, tmp_path):
    done = evolve("echoverse", overrides=quick | worlds("Lax", VAGUE, TOO_KIND), out=tmp_path)
    assert [one.reason.split()[0] for one in done.candidates if one.adopted] == ["Refuse", "Tell", "Let"]
    assert inspect_world(load_recipe(done.winner)).depth.faults == ()
    assert not any(key.startswith("set_aside") for line in metrics_of(tmp_path / "run") for key in line)


@pytest.mark.integration
def test_a_fault_that_only_episodes_reach_is_repaired_midway(worlds, quick, tmp_path):
    view = "SELECT pages, member FROM books LEFT JOIN loans ON book = books.id WHERE books.id = ?"
    code = f'def look(self, book: int): return self.rows("{view}", book)'
    keys = quick | worlds("Brittle") | LOOKING
    keys |= {"evolve.every": 1, "evolve.patches": [{"code": code}], "algorithm.tasks_per_step": 1}
    done = evolve("echoverse", overrides=keys, out=tmp_path)
    assert [one.problem for one in done.candidates] == ["It changes the tools, and none is at fault.", None]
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
def test_a_repair_changes_what_is_at_fault_and_does_no_harm(fault, patch, message, worlds):
    problem = why_not_a_repair(
        *(inspected(json.dumps(worlds("Small", *own))) for own in ([fault], [fault, patch]))
    )
    assert message in problem if message else problem is None


def test_a_worlds_first_patch_may_be_a_repair(worlds):
    assert why_not_a_repair(*(inspected(json.dumps(worlds("Vague", *own))) for own in ([], [TOLD]))) is None


@functools.cache
def inspected(keys):
    return inspect_world(load_recipe("echoverse", json.loads(keys)))


def with_writer(keys, reply, out):
    with serving(reply) as server:
        keys = keys | {"evolve.model": {"name": "writer", "url": server.url}, "evolve.frozen": True}
        return evolve("echoverse", overrides=keys, out=out), server.requests


def test_no_repair_stays_while_claims_fail(worlds, quick, tmp_path):
    false = {"claims": [{"says": "There are no books", "holds": "SELECT count(*) = 0 FROM books"}]}
    keys = quick | worlds("Small", VAGUE, false) | {"evolve.frozen": True}
    done = evolve("echoverse", overrides=keys, out=tmp_path)
    assert [one.problem for one in done.candidates] == ["Only 6 of 7 claims pass, and 95% must."]
    assert done.changes == {}


@pytest.mark.integration
def test_a_model_repairs_a_tool_and_sees_no_held_out_task(worlds, quick, tmp_path):
    replies = iter(["I cannot.", f"For {{book}}: {json.dumps({'code': STRICT})}"])
    keys = quick | worlds("Forgetful")
    done, requests = with_writer(keys, lambda request: next(replies, ""), tmp_path)
    assert [one.verdict for one in done.candidates][:2] == ["invalid", "better"]
    world = find_env(load_recipe(done.winner).env)()
    trained, held_out = (
        {t.data["request"] for t in world.tasks() if (t.split == "train") == side} for side in (1, 0)
    )
    assert "def lend(" in json.dumps(requests[-1]) and not any(
        one in str(requests) for one in held_out - trained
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
    world = find_env(load_recipe(done.winner).env)()
    assert len(list(world.tasks())) == 2 and world.instructions == "You work at a library."
    with pytest.raises(RunError, match="None of 2 drafts"):
        with_writer(keys | {"evolve.proposals": 2}, lambda request: "{}", tmp_path / "b")
