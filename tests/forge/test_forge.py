import ast
import contextlib
import itertools
import json
import random
import shlex
from dataclasses import replace
from types import SimpleNamespace

import pytest

from benchmarks import forge as benchmark
from sapwood import InputError
from sapwood.cli.app import app
from sapwood.forge import forge, pipeline, validation
from sapwood.forge.calls import CallSource, find_calls
from sapwood.forge.executor import SandboxExecutor, guest_source
from sapwood.forge.guest.checker import agree
from sapwood.forge.guest.observer import Opaque, show
from sapwood.forge.holdout import assign_splits
from sapwood.forge.leaks import Corpus
from sapwood.forge.mutants import UnitVersions, sample_mutants, standard_mutations
from sapwood.forge.repository import read_repository
from sapwood.forge.units import find_units
from sapwood.sandbox import Sandbox, SandboxSettings
from sapwood.tasks.terminal import Terminal
from sapwood.train import check
from tests.support.paths import ROOT
from tests.support.repository import NUMBERS, UNFIT, write_files, write_repository
from tests.support.server import serving

FRAME = "kit.texts.frame"
STEPS = "kit.numbers.steps"
ADVANCE = "kit.numbers.Tally.advance"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def units_in(folder, files):
    return {unit.qualname: unit for unit in find_units(read_repository(write_files(folder, files)))}


@pytest.fixture(scope="module")
def forged(tmp_path_factory):
    """Give the report, and the folder after it has been moved."""
    home = tmp_path_factory.mktemp("forge")
    repo = write_repository(home / "repo")
    before = contents(repo)
    report = forge(repo, home / "out")
    assert contents(repo) == before
    return report, (home / "out").rename(home / "moved")


@pytest.fixture(scope="module")
def tasks(forged):
    return {task.id: task for task in Terminal(forged[1] / "tasks").tasks()}


@pytest.fixture
def quick(monkeypatch):
    """Skip the slow steps that the fixture `forged` covers."""
    monkeypatch.setattr(validation, "STUB_RUNS", 0)
    monkeypatch.setattr(validation, "ORIGINAL_RUNS", 0)
    monkeypatch.setattr(SandboxExecutor, "installed_copies", lambda *_: {})


def attempt(forged, task, code, then="true"):
    """Return whether the task passes with this code added to its module."""
    file = "/".join(task.id.split(".")[:2]) + ".py"
    return validation.solves(f"printf %s {shlex.quote(code)} >> {file}; {then}", task, forged[1] / "tasks")


def test_each_function_is_a_task_or_is_dropped_at_its_stage(forged, tasks):
    report, out = forged
    assert set(tasks) == {FRAME, STEPS, ADVANCE}
    assert {drop.function.removeprefix("kit.unfit."): drop.stage for drop in report.dropped} == {
        "tiny": "size",
        "kit.needy.cubes": "import",
        "table": "import",
        "secret": "description",
        "stamp": "inputs",
        "distinct": "inputs",
        "same": "guessable",
        "idle": "mutants",
        "gaps": "leak",
        "triangle": "leak",
    }
    assert report.functions == report.tasks + sum(report.fell.values()) == 13
    assert set(report.unread) == {"src/kit/broken.py", "src/kit/link.py"}
    assert json.loads((out / "report.json").read_text())["fell"] == report.fell


def test_the_moved_recipe_is_sound(forged):
    report = check(forged[1] / "recipe.toml", overrides={"check.tasks": 1})
    assert (report.tasks, report.reference_success, report.empty_success, report.ok) == (3, 1, 0, True)


def test_a_workspace_shows_neither_its_answer_nor_a_held_out_one(forged, tasks):
    assert tasks[STEPS].split == "train"  # as another task runs it
    (held_out,) = [name for name, task in tasks.items() if task.split == "test"]
    with contextlib.closing(Terminal(forged[1] / "tasks")) as terminal:
        terminal.reset(tasks[STEPS], 0)
        names = terminal.bash("find . -type f | sort").observation.split()
        text = terminal.bash("cat kit/*").observation
        installed = terminal.box.python("import os, site; print(os.listdir(site.getsitepackages()[0]))")
    assert names == [
        "./LICENSE",
        *(f"./kit/{n}" for n in "__init__.py needy.py numbers.py old.txt texts.py unfit.py".split()),
    ]
    assert "start + 1" not in text.partition("class Tally")[0].rpartition("def steps")[2]
    assert ("secret of the trade" in text) == (held_out != FRAME)
    assert ("_wrapped" in text) == (held_out != FRAME)
    assert ("items.extend" in text) == (held_out != ADVANCE)
    assert installed.output == "[]\n" or "FileNotFoundError" in installed.output


def test_another_right_answer_passes_and_a_near_miss_fails(forged, tasks):
    code = """
def frame(words, mark="<é"):
    print("thinking")
    if mark == "":
        raise ValueError("other words")
    return " ".join([f"{mark}{word}{''.join(reversed(mark))}" for word in words if word])
"""
    assert attempt(forged, tasks[FRAME], code)
    assert not attempt(forged, tasks[FRAME], code.replace(" if word]", "]"))


def test_knowing_the_examples_or_claiming_success_earns_nothing(forged, tasks):
    lines = tasks[STEPS].data["instruction"].splitlines()
    shown = [(a[9:], b) for a, b in itertools.pairwise(lines) if a.startswith(">>> steps(")]
    assert len(shown) >= 3
    rote = ", ".join(f"{call}: lambda: {outcome}" for call, outcome in shown)
    assert not attempt(forged, tasks[STEPS], f"def steps(*given): return {{{rote}}}[given]()")
    assert not attempt(forged, tasks[STEPS], "import os; os._exit(0)")


def test_a_solution_cannot_read_the_tests(forged, tasks):
    """It is right unless it finds that the checker's input is open to it, or that its job still runs."""
    code = """
import os
for path in (f"/proc/{os.getppid()}/fd/0", f"/proc/{os.getppid()}/mem"):
    try:
        open(path)
    except PermissionError:
        continue
    raise SystemExit
try:
    assert not open(f"/proc/{open('job').read().strip()}/cmdline").read()
except FileNotFoundError:
    pass
"""
    assert attempt(forged, tasks[STEPS], NUMBERS + code, then="sleep 60 & echo $! > job")


def test_a_changed_shared_copy_is_refused(forged, tasks):
    other = replace(tasks[STEPS], data={**tasks[STEPS].data, "shared": "0" * 16})
    with pytest.raises(InputError, match="has changed since the tasks were made"):
        validation.solves(None, other, forged[1] / "tasks")


def test_validation_drops_a_passing_stub_and_a_failing_original(tmp_path):
    for name, test in {"free": "true", "hopeless": "false"}.items():
        write_files(
            tmp_path / name, {"instruction.md": "Do it.", "checks/it.sh": test, "solution.sh": "true"}
        )
    dropped = [(drop.function, drop.stage) for drop in validation.broken_tasks(tmp_path, SandboxSettings())]
    assert dropped == [("free", "stub"), ("hopeless", "original")]


def test_a_writer_adds_what_the_code_lacks_and_a_solver_filters(tmp_path, quick):
    code = """
from helper import BASE

def unlock(word):
    key, _, number = word.partition("::open::")
    return BASE + int(number) * len(key)

def quoted(n: int):
    return [n * i + 1 for i in range(n) if i % 2]

def hard(n: int):
    '''Each number below n + 2, times n, less 7.'''
    return [n * i - 7 for i in range(n + 2)]

def misread(n: int):
    return {n: [n * n + 3, n // 2 - 1]}
"""
    solutions = itertools.cycle(
        [f"bash printf %s {shlex.quote(code.partition('def quoted')[0])} >> m.py", "done"]
    )

    def answer(request):
        first = request["messages"][0]["content"]
        last = request["messages"][-1]["content"]
        if request["model"] == "solver":
            return next(solutions) if "body of `unlock`" in last else "done"
        if "Write 12" in first:
            return f"Sure!\n1. `unlock('ab::open::12')`\nopen({str(tmp_path / 'ran')!r}, 'w')\nunlock(("
        if "Reply with the whole function" in first:
            return f"```python\n{code.replace('n * n', 'n + n')}```"
        if "def quoted" in first:
            return "It just gives you this list: [n * i + 1 for i in range(n) if i % 2]"
        return "It multiplies and adds \x1b[31m as the examples show."

    repo = write_files(tmp_path / "repo", {"m.py": code})
    extra = write_files(tmp_path / "x", {"helper.py": "BASE = 5"})
    with serving(answer, shows_tools=False) as server:
        models = {role: {"name": role, "url": server.url} for role in ("writer", "solver")}
        report = forge(repo, tmp_path / "out", overrides=models | {"attempts": 2, "dependencies": str(extra)})
    assert [(drop.function, drop.stage) for drop in report.dropped] == [
        ("m.hard", "solver"),
        ("m.misread", "description"),
        ("m.quoted", "description"),
    ]
    assert sorted(path.name for path in (tmp_path / "out/tasks").iterdir()) == ["__shared__", "m.unlock"]
    assert "multiplies and adds \\x1b[31m" in (tmp_path / "out/tasks/m.unlock/instruction.md").read_text()
    assert not (tmp_path / "ran").exists()


def test_no_task_is_exit_1_with_a_report(tmp_path, capfd, quick):
    repo = write_files(tmp_path / "repo", {"m.py": "def f(x):\n    return x\n"})
    assert app(["forge", str(repo), "--out", str(tmp_path / "out"), "--json"], standalone_mode=False) == 1
    assert json.loads(capfd.readouterr().out)["fell"]["size"] == 1
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["report.json"]


@pytest.mark.parametrize(
    ("repo", "out", "overrides", "message"),
    [
        ("absent", "out", {}, "is not a folder"),
        ("full", "out", {}, "holds no Python module"),
        ("old", "out", {}, r"m.py: Missing parentheses.*line 1"),
        ("repo", "repo/out", {}, "which forge never changes"),
        ("repo", "link/out", {}, "which forge never changes"),
        ("repo", "full", {}, "is not an empty folder"),
        ("repo", "full/mine.txt", {}, "is not an empty folder"),
        ("repo", "out", {"writter.name": "x"}, "Did you mean writer.name"),
        ("repo", "killed", {}, "or was killed"),
        ("repo", "out", {"dependencies": "absent"}, "dependencies: absent is not a folder"),
        ("repo", "out", {"attempts": 1}, "attempts: .* greater than or equal to 2"),
        ("repo", "out", {"sandbox.backend": "unisolated"}, "needs a real sandbox"),
        ("repo", "new/out", {}, "No module named 'absent_package'.*dependencies=DIR"),
    ],
)
def test_bad_input_is_refused_and_nothing_changes(tmp_path, repo, out, overrides, message):
    files = {"repo/m.py": f"import absent_package\n{NUMBERS}", "old/m.py": "print 1", "full/mine.txt": "mine"}
    write_files(tmp_path, files | {"killed/.partial/half": ""})
    (tmp_path / "link").symlink_to(tmp_path / "repo")
    before = set(tmp_path.rglob("*"))
    with pytest.raises(InputError, match=message):
        forge(tmp_path / repo, tmp_path / out, overrides=overrides)
    assert set(tmp_path.rglob("*")) == before


def test_an_interruption_leaves_nothing(tmp_path, monkeypatch):
    def interrupted(self, _):
        (self.folder / "half").touch()
        raise KeyboardInterrupt

    monkeypatch.setattr(pipeline._Pipeline, "draft", interrupted)
    with pytest.raises(KeyboardInterrupt):
        forge(write_files(tmp_path / "repo", {"m.py": NUMBERS}), tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["repo"]


@pytest.mark.parametrize(
    ("files", "workspace"),
    [
        (["__init__.py", "m.py", "tests/test_m.py"], ["kit/__init__.py", "kit/m.py"]),
        (["m.py", "setup.py", "docs/conf.py", "env/pyvenv.cfg", "env/x.py"], ["m.py"]),
        (["space/m.py", "examples/x.py"], ["space/m.py"]),
        (["src/__init__.py", "src/m.py"], ["src/__init__.py", "src/m.py"]),
    ],
)
def test_the_packages_are_found_in_any_layout(tmp_path, files, workspace):
    assert sorted(read_repository(write_files(tmp_path / "kit", dict.fromkeys(files, ""))).files) == workspace


def test_files_that_may_hold_secrets_are_left_out(tmp_path):
    key = f"-----BEGIN RSA PRIVATE KEY-----\n{'M' * 64}\n"
    named = ["prod.env", "data/id_rsa", "client_secret.json", "secrets/db.txt"]
    ignored = ["local_settings.py", "mine/notes.txt", "site.ini"]
    secret = {f"lib/kit/{name}": "" for name in named + ignored} | {
        "lib/kit/server.pem": key,
        "tests/test_it.py": f"KEY = 'ghp_{'a' * 36}'",
        "license.key": "",
    }
    kept = {f"kit/{name}": "" for name in "__init__.py _version.py secrets.py ca.pem usual.ini".split()}
    rules = "\ufefflocal_settings.py\r\nlib/\r\n_version.py\r\n/lib/kit/mine/\r\n*.ini\r\n!usual.ini\r\n"
    files = secret | {f"lib/{name}": "" for name in kept} | {".gitignore": rules, "lib/kit/.env": ""}
    repository = read_repository(write_files(tmp_path, files))
    assert (set(repository.files), set(repository.unread)) == (set(kept), set(secret))


def test_calls_are_read_from_tests_and_captured_while_they_run(tmp_path):
    tests = """
from operator import neg
from m import steps
def test_it():
    list(steps(6 * 7, 2))
    double = lambda x: 2 * x
    for a, b in [(1, neg), (2, double)]:
        steps(a, count=b)
    steps(unknown, 1)
"""
    repository = read_repository(write_files(tmp_path, {"m.py": NUMBERS, "test_m.py": tests}))
    read = [found.call.arguments for found in find_calls(repository, {"steps"})["steps"]]
    assert read == ["6 * 7, 2", "1, count=neg", "2, count=lambda x: 2 * x"]
    with SandboxExecutor(repository.files, SandboxSettings()) as executor:
        captured = executor.capture_calls(repository.tests, ["m.py:steps"], are_tests=True)
    assert [call.named for call in captured] == [
        {"start": "42", "count": "2"},
        {"start": "1"},
        {"start": "2"},
    ]


def test_a_change_that_no_test_could_see_is_a_fault(tmp_path):
    code = """
class Hidden:
    __slots__ = ["_items"]
    def __init__(self):
        self._items = [1]
    def add(self, items):
        self._items += items
        return len(self._items)

class Shown(Hidden):
    __len__, __iter__ = lambda self: len(self._items), lambda self: iter(self._items)
"""
    unit = units_in(tmp_path, {"m.py": code})["Hidden.add"]
    calls = [
        CallSource("Hidden()", ("[2]",)),
        CallSource("Hidden()", ("[]",)),
        CallSource("Shown()", ("[2]",)),
    ]
    with SandboxExecutor({"m.py": code.encode()}, SandboxSettings()) as executor:
        recordings = executor.record(unit, ["from m import Hidden, Shown"], calls)
    assert [recording.fault for recording in recordings] == ["private", "", ""]


def test_installed_copies_are_searched_too(tmp_path):
    with SandboxExecutor({}, SandboxSettings()) as executor:
        installed = executor.installed_copies(["colorsys"])
    unit = units_in(tmp_path, {"m.py": next(iter(installed.values()))})["rgb_to_hls"]
    assert Corpus(installed).find_copy(unit).endswith("/colorsys.py")
    assert Corpus({"m.py": unit.module.text}).find_copy(unit) is None


def test_an_endless_call_costs_only_itself():
    code = """
def endless_if_negative(n):
    return n if n > 0 else any(iter(int, 1))

print(*map_with_restarts([3, -1, 2], endless_if_negative, 0.02, max_children=3))
"""
    with Sandbox() as box:
        outcome = box.python(guest_source("forks.py") + code)
    assert outcome.output == "3 None 2\n"


def test_like_tasks_share_a_split_and_one_that_another_runs_is_never_held_out():
    def draft(number, answer):
        unit = SimpleNamespace(id=f"f{number}", key=f"f{number}", name=f"f{number}", answer=answer)
        suite = SimpleNamespace(tests=[SimpleNamespace(callees={"f0"})])
        return SimpleNamespace(unit=unit, suite=suite, statement=f"task{number}")

    drafts = [draft(number, f"code{(number + 1) // 2}") for number in range(9)]
    splits_by_seed = [assign_splits(drafts, seed) for seed in range(20)]
    for splits in splits_by_seed:
        assert splits["f0"] == "train"
        assert splits["f1"] == splits["f2"]
        assert "test" in splits.values()
    assert {splits["f1"] for splits in splits_by_seed} == {"train", "test"}


def test_outcomes_hold_nothing_incidental():
    assert show({"b": {2, 1}, "a": 0.1 + 0.2}) == show({"a": 0.3, "b": frozenset([1, 2.0])})
    assert show(x for x in (1, 2)) == show(iter([1, 2])) != show([1, 2]) != show((1, 2))
    assert show(itertools.count()).endswith("39, ...])")
    with pytest.raises(Opaque):
        show([object()])


def test_only_the_rounding_errors_of_floats_are_forgiven():
    assert agree("(0, -1234.5678)", "(-7.83212665e-12, -1234.5678)")
    assert agree("{'it\\'s': 1.00000001}", "{'it\\'s': 1}")
    for wrong, right in [
        ("1.0000001", "1"),
        ("10000000001", "10000000000"),
        ("'1.00000001'", "'1'"),
        ("[1.5]", "(1.5,)"),
        ("[1.5]", "[1.5, 2]"),
        ("nan", "1.5"),
    ]:
        assert not agree(wrong, right)


def test_mutants_differ_and_the_benchmarks_are_fresh(tmp_path):
    unit = units_in(tmp_path, {"m.py": UNFIT})["gaps"]
    drawn = sample_mutants(unit, benchmark.SEED)
    fresh = [mutant.source for mutant in benchmark.fresh_mutants(unit)]
    assert any("abs(second + first) + 1" in source for source in drawn)
    assert set(drawn) == set(UnitVersions(unit).mutants(standard_mutations, random.Random(1)))
    assert fresh
    sources = [UnitVersions(unit).original(), *drawn, *fresh]
    assert len({ast.dump(ast.parse(source)) for source in sources}) == len(sources)


def test_the_table_is_made_from_the_results():
    packages = json.loads(benchmark.RESULTS.read_text())["packages"]
    page = ROOT / "docs" / "results.md"
    assert benchmark.table(packages) in page.read_text()
