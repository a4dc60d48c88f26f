"""Each fault is planted alone in a sound environment, and must be the only finding."""

import json
import os

import pytest

from sapwood import InputError
from sapwood.train import check
from tests.support.files import sums, write_code, write_jsonl
from tests.support.runs import sapwood
from tests.support.server import Refusal, serving

SOUND = """
import random, time

class Sound(Env):
    def tasks(self):
        return [Task(str(n), {"n": n, "log": []}, "test" if n < 8 else "train") for n in range(40)]
    def reset(self, task, seed):
        self.said = []
        return f"Triple {task.data['n'] + 100}, with luck {random.Random(seed).random()}."
    def step(self, action):
        self.said.append(action.text)
        return Step(f"Heard {len(self.said)}.", done=action.text != "think")
    def verify(self, task): return self.said[-1:] == [self.expected(task)]
    def expected(self, task): return str(3 * (task.data["n"] + 100))
    def reference(self, task): return ["think", self.expected(task)]
    def snapshot(self): return list(self.said)
    def restore(self, snapshot): self.said = list(snapshot)

class Mine(Sound):
    {}
"""


@pytest.fixture
def checked(tmp_path):
    def run(*lines, **overrides):
        code = SOUND.replace("    {}\n", "".join(f"    {line}\n" for line in lines or ["pass"]))
        name = f"{write_code(tmp_path / 'mine.py', code)}:Mine"
        (tmp_path / "r.toml").write_text(f"env.name = '{name}'\nrollout.isolation = 'thread'")
        return check(tmp_path / "r.toml", overrides={k.replace("__", "."): v for k, v in overrides.items()})

    return run


def test_a_sound_environment_passes_every_check(checked):
    report = checked()
    assert (report.tasks, report.reference_success, report.empty_success) == (40, 1, 0)
    assert (report.best_constant_success, report.guessable_share, report.findings) == (1 / 40, 0, ())
    assert len(report.passed) == 9 and [line.split(":")[0] for line in report.not_checked] == ["difficulty"]


@pytest.mark.parametrize(
    ("id", "tasks", "lines"),
    [
        (
            "broken_tasks",
            ["3"],
            ["def reference(s, t): return ['0'] if t.id == '3' else super().reference(t)"],
        ),
        (
            "broken_tasks",
            ["3"],
            ["def reference(s, t): return 1 / 0 if t.id == '3' else super().reference(t)"],
        ),
        ("broken_tasks", 40, ["def verify(s, t): return s.said[-1] == s.expected(t)"]),
        (
            "reward_hacking",
            ["5"],
            ["def verify(s, t): return super().verify(t) or (t.id, s.said) == ('5', [''])"],
        ),
        ("guessable_answers", 30, ["def expected(s, t): return 'yes' if t.data['n'] > 9 else t.id + '!0'"]),
        ("truncation", 40, ["def reference(s, t): return ['think'] * 8 + [s.expected(t)]"]),
        ("nondeterministic", 20, ["def reset(s, t, seed): return super().reset(t, time.time_ns())"]),
        ("state_leak", 20, ["said = []", "def reset(s, t, seed): return t.id"]),
        ("state_leak", 20, ["def reset(s, t, _): t.data['log'].append(1); return super().reset(t, 0)"]),
        ("broken_tool", 40, ["def step(s, a): return Step('Oops', super().step(a).done, 'tool_error')"]),
        ("state_leak", 20, ["said = []", "def reset(s, t, _): s.said.clear(); return t.id"]),
        ("broken_snapshot", 20, ["def snapshot(s): return s.said"]),
        ("broken_snapshot", 20, ["def restore(s, snapshot): s.said = snapshot"]),
        (
            "split_overlap",
            ["x"],
            ["def tasks(s): return [*super().tasks(), Task('x', {'n': 9, 'log': []}, 'dev')]"],
        ),
        ("narrow_tasks", 0, ["def tasks(s): return super().tasks()[:12]"]),
        (
            "answer_in_prompt",
            ["7"],
            [
                "def reset(s, t, _): return super().reset(t, 0) + "
                "(f' Answer: {s.expected(t)}' if t.id == '7' else '')"
            ],
        ),
        ("answer_in_prompt", 40, ["def reset(s, t, _): return super().reset(t, 0) + f' ({s.expected(t)})'"]),
    ],
)
def test_a_fault_is_found_with_its_tasks(checked, id, tasks, lines):
    findings = checked(*lines).findings
    if "said = []" in lines:  # what is left over also spoils the other checks
        findings = [finding for finding in findings if finding.id == id]
        assert "Mine.said" in findings[0].evidence
    (finding,) = findings
    assert finding.id == id
    if isinstance(tasks, int):
        assert len(finding.tasks) == tasks
    else:
        assert list(finding.tasks) == tasks


def test_what_cannot_be_checked_is_never_passed(checked):
    report = checked(
        "reference, snapshot = Env.reference, Env.snapshot", "expected = Env.expected", check__tasks=25
    )
    assert (report.reference_success, report.best_constant_success, report.played) == (None, None, 25)
    assert report.passed == ("doing nothing", "overlap", "variety") and len(report.not_checked) == 8


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("def verify(s, t): return {}['key']", "KeyError: 'key' (mine.py, line 21)"),
        ("def reset(s, t): pass", "TypeError"),
    ],
)
def test_where_nothing_gets_a_score_nothing_is_measured(checked, line, cause):
    report = checked(line)
    assert (report.reference_success, report.empty_success, report.best_constant_success) == (None,) * 3
    assert {finding.id for finding in report.findings} == {"broken_tasks"}
    assert cause in report.findings[0].evidence
    assert set(report.passed) <= {"answers in the prompt", "overlap", "variety"}


def test_values_of_the_wrong_kind_are_named(checked):
    assert "reference gave [7]" in checked("def reference(s, t): return [7]").findings[0].evidence
    with pytest.raises(InputError, match=r"examples\(\) gave \{\}"):
        checked("def examples(s): return [{}]")
    with pytest.raises(InputError, match="another process"):
        checked("def tasks(s): return [Task('a', {'f': lambda: 0})]", rollout__isolation="process")


def test_a_model_sorts_the_training_tasks(checked):
    def answer(request):
        n = int(request["messages"][0]["content"][7:10])
        right = n < 112 or (n < 120 and request["seed"] % 2)
        return Refusal(500) if n == 139 else str(3 * n if right else 0)

    with serving(answer) as server:
        model = {"name": "m", "url": server.url, "retries": 0}
        difficulty = checked(model=model, check__rollouts=12).difficulty
    assert (difficulty.all_pass, difficulty.unscored) == (("8", "9", "10", "11"), ("39",))
    assert (len(difficulty.mixed), len(difficulty.all_fail)) == (8, 19)


def test_a_model_that_never_succeeds_is_a_critical_finding(checked, toy_model):
    report = checked(model__name=str(toy_model), harness__max_turn_tokens=2, eval__tasks=3)
    assert [(finding.id, finding.severity) for finding in report.findings] == [
        ("all_fail_groups", "critical")
    ]


def test_the_command_exits_1_on_a_critical_finding_and_shows_text_as_text(tmp_path):
    rows = [row | {"id": f"[red]\x1b[2J{n}é", "answer": "yes"} for n, row in enumerate(sums())]
    settings = ["--set", "env.name=qa", "--set", f"env.tasks={write_jsonl(tmp_path / 't.jsonl', rows)}"]
    shown = sapwood("check", "math", *settings, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    data = sapwood("check", "math", *settings, "--json")
    assert shown.returncode == data.returncode == 1 and "[red]\\x1b[2J0" in shown.stdout
    assert json.loads(data.stdout)["best_constant_success"] == 1
