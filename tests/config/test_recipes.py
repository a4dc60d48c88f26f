import codecs
import json
import re
import subprocess
import sys
import tomllib

import pytest

from sapwood import InputError
from sapwood.config.files import builtin_names, parse_assignment
from sapwood.config.listings import listings
from sapwood.config.loader import load_recipe
from sapwood.envs.catalog import find_env
from sapwood.envs.datasets.task_set import load_tasks
from sapwood.tasks.browser.installed import PROGRAMS
from sapwood.train import dry_run
from tests.support.optional import need_one_of
from tests.support.paths import ROOT

TOML = 'steps = 3\n[model]\nname = "tiny"\n[env]\nname = "directory"\n[learner]\nlr = 1e-4\n'
YAML = "steps: 3\nmodel:\n  name: tiny\nenv.name: directory\nlearner:\n  lr: 1e-4\neval:\n"
ENV = """
from sapwood import *
class Mine(Env):
    def tasks(self): return {tasks}
    def reset(self, task, seed): return "hello"
    def step(self, action): return Step(done=True)
    def verify(self, task): return 0
    {more}
"""
NEEDS = {listing.name: listing.programs for listing in listings()}
COMMANDS = {"bubblewrap": ["bwrap"], "chromium": PROGRAMS, "lean": ["lean"]}


@pytest.mark.parametrize("name", builtin_names())
def test_every_built_in_recipe_passes_its_checks(name):
    for program in NEEDS[name]:
        need_one_of(*COMMANDS[program])
    fewer = {"env.seeds": 12} if name == "browser" else {}  # each is opened in Chromium
    assert dry_run(name, overrides=fewer)["format"] == 1


def test_the_list_gives_each_recipes_needs():
    listed = {listing.name: listing for listing in listings()}
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert {extra for listing in listed.values() for extra in listing.extras} <= extras.keys()
    assert [name for name, listing in listed.items() if not (listing.timing or listing.gpus)] == []
    faraday = listed["faraday"]
    rooms = listed["rooms"]
    assert (faraday.download_gb, faraday.programs, faraday.mechanics_only) == (1.0, ["bubblewrap"], True)
    assert (rooms.download_gb, rooms.programs, rooms.mechanics_only) == (0, [], False)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"step": 3}, "unknown key step. Did you mean steps?"),
        ({"algorithm.groupsize": 3}, "Did you mean algorithm.group_size?"),
        ({"algoritm.name": "grpo"}, "Did you mean algorithm.name?"),
        ({"lr": 0.1}, "Did you mean learner.lr?"),
        ({"learner.learning_rate": 0.1}, "Did you mean learner.lr?"),
        ({"env.hop": 3}, "Did you mean env.hops?"),
        ({"env.name": "directry"}, "Did you mean directory?"),
        ({"env.hops": "many"}, "env.hops cannot be 'many'"),
        ({"env.hops": 0}, "env.hops must be from 1 to 8"),
        ({"steps": True}, "steps cannot be True"),
        ({"learner.lr": float("nan")}, "learner.lr cannot be nan"),
        ({"harness": "tiny"}, "such as harness.instructions"),
        ({"harness.top_p": 0.9}, "Did you mean rollout.top_p"),
        ({"rollout.top_k": -5}, "rollout.top_k cannot be -5"),
        ({"rollout.temperature": 0}, "rollout.temperature cannot be 0"),
        ({"algorithm.group_size": 1}, "group_size to 2 or more"),
        ({"harness.thinking_budget": 8}, "leaves no room"),
        ({"format": 2}, "Upgrade Sapwood"),
    ],
    ids=str,
)
def test_a_bad_setting_is_named_with_its_mend(overrides, message):
    with pytest.raises(InputError, match=re.escape(message)):
        dry_run("quickstart", overrides=overrides)


@pytest.mark.parametrize(("suffix", "text"), [("toml", TOML), ("yaml", YAML)])
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_files_as_people_save_them_read_alike(tmp_path, suffix, text, encoding, newline):
    (tmp_path / "clean.toml").write_text(TOML)
    path = tmp_path / f"my recipe.{suffix.upper()}"
    path.write_text(text, encoding=encoding, newline=newline)
    assert load_recipe(path) == load_recipe(tmp_path / "clean.toml")


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 19))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("r.toml", b"steps = ", "not valid TOML"),
        ("r.toml", b"steps = 3", "model.name is missing"),
        ("r.toml", b"# caf\xe9", "not UTF-8 at line 1"),
        ("r.toml", b"#" * 1_000_001, "too large"),
        ("r.toml", b"a = " + b"[" * 5000, "too large"),
        ("r.yaml", b"", "holds no settings"),
        ("r.yaml", codecs.BOM_UTF8 + b"steps: 1\nsteps: 2", "steps is set twice"),
        ("r.yaml", b"steps: !!python/name:os.getcwd", "not valid YAML"),
        ("r.yaml", BOMB.encode(), "too large"),
        ("r.json", b"{}", "not a built-in recipe"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_recipe(tmp_path / name)


def test_flags_are_json_or_else_text():
    flags = ["a=1e-5", "a=False", "a=[0.9, 0.95]", "a=null", "a=org/name=2", "a=007"]
    assert [parse_assignment(flag)[1] for flag in flags] == [
        1e-5,
        False,
        [0.9, 0.95],
        None,
        "org/name=2",
        "007",
    ]


@pytest.mark.parametrize(
    ("tasks", "more", "message"),
    [
        ("[Task('a', {})]", "", "no test tasks"),
        ("[Task('a', {}, 'test')]", "", "no train tasks"),
        ("[Task('a', {'n': 1}), Task('a', {'n': 2})]", "", "Two tasks have the id a"),
        ("[Task('a', {'n': 1}), Task('b', {'n': 1}, 'test')]", "", "hold the same data"),
        ("[Task('a', {}, 'tests')]", "", "Did you mean test?"),
        ("['a']", "", "Give sapwood.Task"),
        ("1 / 0", "", "ZeroDivisionError: division by zero (mine.py, line 4)"),
        ("[]", "def broken(", "SyntaxError"),
        ("[]", "def __init__(self, size): pass", "env.size is missing"),
        (
            "[Task('a', {'n': 1}), Task('b', {'n': 2}, 'test')]",
            "examples = tasks; reference = lambda self, task: ['x']",
            "task a scores 0",
        ),
    ],
)
def test_a_broken_environment_is_refused_before_a_model_loads(tmp_path, tasks, more, message):
    (tmp_path / "mine.py").write_text(ENV.format(tasks=tasks, more=more))
    (tmp_path / "r.toml").write_text(TOML.replace("directory", "mine.py:Mine"))
    with pytest.raises(InputError, match=re.escape(message)):
        dry_run(tmp_path / "r.toml")


@pytest.mark.parametrize("hops", [1, 2, 4])
def test_a_directory_task_takes_one_look_up_for_each_hop(hops):
    tasks = load_tasks(find_env(load_recipe("quickstart", {"env.hops": hops}).env))
    task = tasks.split("test")[0]
    assert [call.name for call in tasks.env.reference(task)] == ["search"] * hops + ["answer"]
    assert tasks.source().reset(task, 0).count("the boss of") == hops - 1


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["list"], 0),
        (["check", "sql", "--set", "check.tasks=20"], 0),
        (["train", "quickstart", "--dry-run", "--set", "model.name=tiny"], 0),
        (["train", "quickstart", "--set", "stpes=1"], 2),
    ],
)
def test_commands_without_a_model_never_load_torch(tmp_path, arguments, code):
    command = [sys.executable, "-X", "importtime", "-m", "sapwood", *arguments, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and not imported & {"torch", "transformers"}
    assert (done.returncode, "error" in json.loads(done.stdout)) == (code, bool(code))
    assert "Traceback" not in done.stderr and not list(tmp_path.iterdir())
