"""The small built-in environments, and the soundness of their recipes."""

import contextlib
import sqlite3

import pytest

from sapwood import Action, InputError, Task, ToolCall
from sapwood.envs import sqlite
from sapwood.tasks.rooms import Rooms
from sapwood.train import check
from tests.support.chat import play_moves
from tests.support.files import write_jsonl
from tests.support.server import Refusal, serving


def last_seen(played):
    return played.exchanges[-1].results[0]


@pytest.mark.parametrize(
    "name",
    [
        "quickstart",
        "math",
        "search",
        "code",
        "sql",
        "terminal",
        "support",
        "babyai",
        "textworld",
        "dark-room",
    ],
)
def test_every_recipe_is_sound_without_extra_files(name):
    report = check(name, overrides={"check.tasks": 2 if name in ("textworld", "code", "terminal") else 6})
    assert (report.reference_success, report.empty_success) == (1, 0)
    assert report.ok and {"determinism", "state between episodes", "overlap"} <= set(report.passed)


def test_math_can_use_python():
    played = play_moves("math", lambda reference: ["python print(2**10)", *reference], env__python=True)
    assert played.exchanges[0].results == ("1024",) and played.solved


def test_search_ranks_hotpotqas_passages_or_a_corpus(tmp_path):
    context = [["Oslo", ["Oslo is a city.", " It lies in Norway."]], ["Cats", ["A cat is an animal."]]]
    tasks = write_jsonl(
        tmp_path / "t.jsonl", [{"question": "Where?", "answer": "Norway", "context": context}]
    )
    played = play_moves("search", ["search oslo", "search zebra", "answer norway."], env__tasks=tasks)
    assert played.exchanges[0].results == ("Oslo: Oslo is a city. It lies in Norway.",)
    assert played.exchanges[1].results == ("Nothing was found.",) and played.solved
    corpus = write_jsonl(tmp_path / "c.jsonl", [{"title": "Zebra", "text": "Striped."}, {"text": "Plain."}])
    assert (
        last_seen(play_moves("search", ["search zebra"], env__tasks=tasks, env__corpus=corpus))
        == "Zebra: Striped."
    )


def test_a_task_without_passages_is_named_and_does_not_spoil_its_file(tmp_path):
    rows = [
        {"question": "Who?", "answer": "Ann", "context": c, "supporting_facts": [["A", 0]]}
        for c in ([], ["A"])
    ]
    report = check("search", overrides={"env.tasks": write_jsonl(tmp_path / "t.jsonl", rows)})
    assert report.ok and ("broken_tool", ("1",)) in [
        (finding.id, finding.tasks) for finding in report.findings
    ]


@pytest.fixture
def humaneval(tmp_path):
    row = {
        "task_id": "T/0",
        "prompt": 'import math\n\ndef root(x):\n    """\n    >>> root(4)\n    2\n    """\n',
        "entry_point": "root",
        "canonical_solution": "    return math.isqrt(x)\n",
        "test": "def check(candidate):\n    assert candidate(81) == 9\n",
    }
    return write_jsonl(tmp_path / "t.jsonl", [row])


def test_code_is_revised_on_visible_tests_and_scored_on_hidden_ones(humaneval):
    played = play_moves("code", lambda reference: ["    return 3", *reference], env__tasks=humaneval)
    assert played.exchanges[0].results[0].startswith("assert root(4) == 2 failed: got 3") and played.solved
    fitted = play_moves("code", ["    return 2"], env__tasks=humaneval)
    assert fitted.done and fitted.score.success == 0 and "81" not in str(fitted)


@pytest.mark.parametrize("reply", ["    print('passed')", "    import sys; sys.exit(0)", "exit()", ""])
def test_exiting_early_or_printing_passed_earns_nothing(humaneval, reply):
    assert play_moves("code", [reply], env__tasks=humaneval).score.success == 0


@pytest.fixture
def spider(tmp_path):
    (tmp_path / "db" / "zoo").mkdir(parents=True)
    with contextlib.closing(sqlite3.connect(tmp_path / "db/zoo/zoo.sqlite")) as connection:
        connection.executescript("CREATE TABLE t (a, b); INSERT INTO t VALUES (1, 'x'), (2, 'y'), (2, 'y')")
    queries = [
        "SELECT a, b FROM t",
        "SELECT a FROM t ORDER BY a DESC",
        "SELECT a FROM t WHERE a > 5",
        "SELECT c",
    ]
    rows = [{"db_id": "zoo", "question": f"Frage {n}", "query": query} for n, query in enumerate(queries)]
    return {"env__tasks": write_jsonl(tmp_path / "t.jsonl", rows), "env__database": str(tmp_path / "db")}


@pytest.mark.parametrize(
    ("task", "query", "success"),
    [
        (0, "select b, a from t order by a desc;", 1),
        (0, "SELECT DISTINCT a, b FROM t", 0),
        (0, "SELECT a FROM t", 0),
        (0, "SELEC", 0),
        (1, "```sql\nSELECT a * 1.0 FROM t ORDER BY -a\n```", 1),
        (1, "SELECT a FROM t", 0),
    ],
)
def test_sql_is_scored_by_its_result(spider, task, query, success):
    assert play_moves("sql", [f"answer {query}"], task, **spider).score.success == success


def test_sql_can_only_read_and_not_for_long(spider, tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "SECONDS", 0.2)
    endless = "WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM r) SELECT max(n) FROM r"
    tries = ["DELETE FROM t", f"ATTACH '{tmp_path}/new' AS n", f"VACUUM INTO '{tmp_path}/new'", endless]
    played = play_moves("sql", [f"query {sql}" for sql in [*tries, "SELECT count(*) FROM t"]], **spider)
    assert [exchange.status for exchange in played.exchanges] == ["invalid"] * 4 + ["ok"]
    assert last_seen(played) == "count(*)\n3\n(1 rows)" and not (tmp_path / "new").exists()


def test_check_names_an_empty_result_and_a_broken_query(spider):
    report = check("sql", overrides={key.replace("__", "."): value for key, value in spider.items()})
    named = {finding.id: finding.tasks for finding in report.findings}
    assert (named["guessable_answers"], named["broken_tasks"]) == (("3",), ("4",))


@pytest.fixture
def chores(tmp_path):
    files = {
        "instruction.md": "Sort in.txt into out.txt.",
        "files/in.txt": "b\na\n",
        "solution.sh": "sort in.txt > out.txt\r\n",
        "checks/made.sh": "test -f out.txt\r\n",
        "checks/sorted.py": "def test_it():\n    assert open('out.txt').read() == 'a\\nb\\n'",
    }
    for name, text in files.items():
        path = tmp_path / "sort" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
    return str(tmp_path)


def test_terminal_reads_a_task_folder_and_reports_each_assertion(chores):
    assert play_moves("terminal", env__tasks=chores).solved
    half = play_moves("terminal", ["bash cp in.txt out.txt; test() { :; }", "bash ls -A"], env__tasks=chores)
    assert (half.score.success, half.score.assertions) == (0, {"made.sh": True, "sorted.py": False})
    assert last_seen(half) == "in.txt\nout.txt"


def test_terminal_refuses_a_check_that_it_would_not_run(chores, tmp_path):
    (tmp_path / "sort" / "checks" / "more.bash").touch()
    with pytest.raises(InputError, match="would never be run"):
        play_moves("terminal", env__tasks=chores)


def test_terminal_keeps_one_shell_for_300_turns(chores):
    played = play_moves("terminal", ["bash echo $((++n))"] * 300, env__tasks=chores)
    assert last_seen(played) == "300"


def test_support_hides_the_goal_and_scores_the_final_state():
    played = play_moves("support")
    assert played.solved and "Please" in played.exchanges[0].results[0]
    assert "Please" not in played.opening[0].text
    assert not play_moves("support", lambda reference: [*reference[:2], reference[-1]]).solved


def test_a_simulated_user_speaks_through_an_endpoint_and_its_failure_is_unscored():
    def user(request):
        return "GOODBYE" if len(request["messages"]) > 2 else "I want something."

    for answer, solved in [(user, True), (lambda _: Refusal(500), None), (lambda _: "", None)]:
        with serving(answer) as server:
            played = play_moves("support", env__user={"name": "u", "url": server.url, "retries": 0})
        assert (played.score and played.solved) == solved
        assert "Please" in server.requests[0]["messages"][0]["content"]


def test_a_simulated_user_can_be_a_local_model(toy_model):
    first, second = (play_moves("support", ["Hello?"], env__user=str(toy_model)) for _ in range(2))
    assert last_seen(first) == last_seen(second) != last_seen(play_moves("support", ["Hello?"]))


def test_a_tool_is_offered_only_if_asked_for():
    assert play_moves("math", [ToolCall("python", {"code": "1"})]).failure.part == "tasks"


def test_in_the_dark_room_staying_put_makes_every_forecast_right():
    env = Rooms(forecast=True)
    thing = env.reset(Task("t", {"tour": ["attic", "loft"]}), 0).partition("with a ")[2].partition(".")[0]
    steps = [env.step(Action(reply)) for reply in (f"north {thing}", "wait shadow", "east")]
    assert [(step.status, step.shaping["forecast"], step.done) for step in steps] == [
        ("invalid", 1, False),
        ("ok", 0, False),
        ("ok", -1, True),
    ]
