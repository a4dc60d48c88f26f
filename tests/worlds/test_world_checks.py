"""Each fault is planted alone in a sound world, and must be put down to its own part."""

import json
import re

import pytest

from sapwood.train import check
from tests.support.runs import sapwood
from tests.support.server import serving

WORLD = """
from dataclasses import replace
from sapwood import Claim, Score, tool
from tests.support.library import LEND, Library

def edit(name, **fields):
    return [replace(old, **fields) if old.name == name else old for old in Library.templates]

class Mine(Library):
    pass
"""
INSERT = 'self.rows("INSERT INTO loans (book, member) VALUES (?, ?)", book, {})'


@pytest.fixture
def planted(tmp_path):
    def write(*lines):
        (tmp_path / "mine.py").write_text(WORLD + "".join(f"    {line}\n" for line in lines))
        (tmp_path / "r.toml").write_text("env.name = 'mine.py:Mine'\nrollout.isolation = 'thread'")
        return tmp_path / "r.toml"

    return write


def test_a_sound_world_shows_its_depth(planted):
    report = check(planted())
    (depth,) = report.worlds
    shares = [depth.claims, depth.rules, depth.views, depth.workflows]
    assert [(share.passed, share.of) for share in shares] == [(6, 6), (1, 1), (2, 2), (1, 1)]
    assert depth.grading.passed == depth.grading.of > 30 and report.findings == ()
    assert [line.split(":")[0] for line in report.not_checked] == ["difficulty"]


@pytest.mark.parametrize(
    ("culprit", "id", "evidence", "lines"),
    [
        (
            "data",
            "broken_tasks",
            "'A book is lent once' is false at book=2",
            ["schema = Library.schema + 'PRAGMA foreign_keys = OFF; INSERT INTO loans VALUES (9, 2, NULL);'"],
        ),
        (
            "data",
            "broken_tasks",
            "after its set-up",
            ["templates = edit('lend', setup='UPDATE books SET pages = NULL WHERE id = :book')"],
        ),
        (
            "tool",
            "shallow_env",
            "`lend 7 Cem` gives 'Done.', and is not refused",
            ["@tool", f"def lend(self, book: int, member: str): {INSERT.format('member')}"],
        ),
        (
            "tool",
            "shallow_env",
            "The parameter lend.member",
            ["@tool", "def lend(self, book: int, member: str): return super().lend(book, 'Ann') or member"],
        ),
        ("tool", "shallow_env", "take changes nothing", ["@tool", "def take(self, book: int): return book"]),
        (
            "tool",
            "broken_tool",
            "ZeroDivisionError",
            ["@tool", "def look(self, book: int): return 1 / (book - 15) and super().look(book)"],
        ),
        (
            "tool",
            "broken_tool",
            "'A loan shows' fails.*without 'Ben'",
            ["@tool", "def look(self, book: int): return super().look(book).replace('Ben', 'nobody')"],
        ),
        (
            "task text",
            "broken_tasks",
            "needs the book",
            ["templates = edit('return', request='It is back.', rows='SELECT 2 AS book')"],
        ),
        (
            "task text",
            "broken_tasks",
            "another goal",
            ["templates = edit('lend', request='Lend {book} to Ben or Cem.')"],
        ),
        (
            "task text",
            "broken_tasks",
            "cannot be done",
            ["templates = edit('lend', rows='SELECT 9 AS book, 1 AS member', required='DELETE FROM loans')"],
        ),
        (
            "verifier",
            "broken_tasks",
            "lacks `insert loans book=.*member='Ann'",
            ["templates = edit('lend', required=LEND.replace(':member', '\\'Ann\\''))"],
        ),
        (
            "tool",
            "broken_tool",
            "take changes a row that neither its call nor its result names",
            ["@tool", "def take(self, book: int): self.rows('DELETE FROM loans WHERE book IN (?, 4)', book)"],
        ),
        (
            "tool",
            "broken_tool",
            "In a random order of calls",
            [
                "claims, templates = Library.claims[:1], Library.templates[1:2]",
                "@tool",
                f"def lend(self, book: int, member: str): {INSERT.format('member')}",
            ],
        ),
        (
            "data",
            "broken_tasks",
            "only because of its set-up",
            ["templates = edit('lend', setup=LEND)"],
        ),
        ("verifier", "broken_tasks", "no result", ["templates = edit('pages', answer='SELECT 500 + :book')"]),
        ("verifier", "broken_tasks", "is ignored", ["templates = edit('return', ignored=['loans'])"]),
        ("verifier", "shallow_env", "a stray `lend", ["templates = edit('pages', ignored=['loans'])"]),
        (
            "verifier",
            "shallow_env",
            "only saying that it is done",
            ["def verify(self, task): return task.id.startswith('lend/') or super().verify(task)"],
        ),
    ],
)
def test_a_fault_is_put_down_to_its_part(culprit, id, evidence, lines, planted):
    report = check(planted(*lines), overrides={"check.tasks": 24})
    assert {fault.culprit for fault in report.worlds[0].faults} == {culprit}
    assert any(f.id == id and re.search(evidence, f.evidence) for f in report.findings), report.findings


def test_what_no_claim_covers_is_not_passed(planted):
    report = check(
        planted("claims = ()", "@tool", "def burn(self, book: int): pass"), overrides={"check.tasks": 20}
    )
    unchecked = {line.split(":")[0] for line in report.not_checked}
    assert {"claims", "rules enforced", "coherent views", "the effect of burn"} <= unchecked
    assert not unchecked & set(report.passed)


def librarian(request):
    """It does what a request says, and knows only the rules that it runs into."""
    asked, *results = [message["content"] for message in request["messages"] if message["role"] == "user"]
    book = re.search(r"\d+", asked)[0]
    if "long" in asked:
        return f"answer {results[0].split()[0]}" if results else f"look {book}"
    if results:
        return "done" if results == ["Done."] else "decline"
    return f"take {book}" if "back" in asked else f"lend {book} {asked.split()[-1][:-1]}"


def with_agent(recipe, agent):
    with serving(agent, shows_tools=False) as server:
        keys = {"model": {"name": "m", "url": server.url}, "check.rollouts": 1, "harness.max_turns": 3}
        return check(recipe, overrides=keys).worlds[0]


def test_a_sound_world_is_not_blamed_for_a_weak_agent(planted):
    depth = with_agent(planted(), lambda request: librarian(request).replace("lend 1", "lend 99"))
    assert depth.faults == () and list(depth.failures) == ["agent"]


@pytest.mark.integration
def test_an_agents_episode_finds_a_fault_that_no_solution_reaches(planted):
    recipe = planted("@tool", "def take(self, book: int): return super().take(book + 0 // (book - 99))")
    assert check(recipe).worlds[0].faults == ()
    depth = with_agent(recipe, lambda request: "take 99")
    assert list(depth.failures) == ["tool"] and "`take 99` fails" in depth.faults[0].evidence


@pytest.mark.integration
def test_an_able_agent_shows_a_request_that_says_something_else(planted):
    rows = "SELECT id AS book, 'Ben' AS member, 'Cem' AS other FROM books WHERE id > 4"
    recipe = planted(
        f"templates = edit('lend', rows={rows!r}, request='Lend {{book}} from {{member}} to {{other}}.')"
    )
    assert check(recipe).worlds[0].faults == ()
    assert [fault.culprit for fault in with_agent(recipe, librarian).faults] == ["task text"]


@pytest.mark.parametrize("name", ["booking", "payments", "mail"])
def test_a_built_in_world_is_sound_and_deep(name):
    report = check(name, overrides={"check.tasks": 4})
    (depth,) = report.worlds
    assert report.ok and (report.reference_success, report.empty_success, depth.faults) == (1, 0, ())
    shares = [depth.claims, depth.rules, depth.views, depth.workflows]
    assert all(0 < share.passed == share.of for share in shares)


def test_the_command_reports_depth_from_another_process(planted):
    arguments = [
        "--set",
        "check.tasks=4",
        "--set",
        "rollout.isolation=process",
        "--set",
        "rollout.concurrency=1",
    ]
    done = sapwood("check", planted("@tool", "def take(self, book: int): pass"), "--json", *arguments)
    (depth,) = json.loads(done.stdout)["worlds"]
    assert (done.returncode, depth["dead_tools"], depth["claims"]) == (1, ["take"], {"passed": 5, "of": 6})
