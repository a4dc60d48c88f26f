"""Environments of other standards, each with its real package; and packages that add their own."""

import functools
import json
import random
import socket
import subprocess
import sys

import pytest
from bfcl_eval.eval_checker.multi_turn_eval.multi_turn_checker import multi_turn_checker

from sapwood import Action, InputError, ToolCall
from sapwood.adapters.bfcl import Bfcl
from sapwood.adapters.bfcl.package import entries, read_call
from sapwood.adapters.mcp import Mcp
from sapwood.adapters.reasoning_gym import ReasoningGym
from sapwood.chat.calls import HermesFormat
from sapwood.core.plugins import installed
from sapwood.runs.folder import RunFolder
from sapwood.train import check, dry_run, evaluate, train
from tests.support.chat import ENVS, play_moves, tokenizer_for
from tests.support.files import write_jsonl
from tests.support.models import plain_model
from tests.support.runs import metrics_of, sapwood_here
from tests.support.server import serving

COUNTER = [sys.executable, str(ENVS.with_name("mcp_server.py"))]


def scored(env, task, actions):
    env.reset(task, 0)
    for action in actions:
        env.step(action)
    return env.verify(task)


def acted(move):
    """A call goes through the format that a model would write it in."""
    if not isinstance(move, ToolCall):
        return Action(move)
    calls = bfcl_calls().parse(bfcl_calls().write(move))
    return Action("", calls)


@functools.cache
def bfcl_calls():
    return HermesFormat(Bfcl().tools)


@pytest.fixture(scope="module")
def bfcl():
    return (env := Bfcl()), {task.id: task for task in env.tasks()}


def test_bfcls_references_pass_all_800_tasks_and_doing_nothing_passes_none(bfcl):
    env, tasks = bfcl
    assert len(tasks) == 800
    for task in tasks.values():
        assert scored(env, task, map(acted, env.reference(task))).success == 1, task.id
        assert scored(env, task, [Action("No.")] * len(task.data["requests"])).success == 0, task.id
        assert task.split == tasks[f"multi_turn_base_{task.id.rpartition('_')[2]}"].split


def test_bfcl_scores_changed_solutions_as_the_packages_own_checker_does(bfcl):
    (env, tasks), rng, verdicts = bfcl, random.Random(0), []
    for entry, references in rng.sample([*entries("base"), *entries("miss_param")], 100):
        turns = [list(calls) for calls in references]
        turn, call = rng.choice(turns), rng.choice([call for calls in references for call in calls])
        rng.choice([lambda t, c: t.append(c), lambda t, _: rng.shuffle(t), lambda t, _: t and t.pop()])(
            turn, call
        )
        theirs = multi_turn_checker(
            [[[one] for one in calls] for calls in turns], references, entry, "", "test"
        )
        actions = [acted(move) for calls in turns for move in (*map(read_call, calls), "Done.")]
        assert scored(env, tasks[entry["id"]], actions).success == theirs["valid"], entry["id"]
        verdicts.append(theirs["valid"])
    assert 20 < sum(verdicts) < 80


def test_bfcl_takes_arguments_as_data_and_only_for_the_tasks_tools(bfcl, tmp_path):
    env, tasks = bfcl
    env.reset(
        next(t for t in tasks.values() if set(t.data["services"]) == {"GorillaFileSystem", "MathAPI"}), 0
    )
    code = f"__import__('pathlib').Path({str(tmp_path / 'ran')!r}).touch()"
    assert json.loads(env.step(acted(ToolCall("echo", {"content": code}))).observation[0]) == {
        "terminal_output": code
    }
    refused = [
        ("_load_scenario", {"scenario": {}}),
        ("post_tweet", {}),
        ("power", {"base": 9, "exponent": 10**9}),
    ]
    assert [env.step(Action("", (ToolCall(*call),))).status for call in refused] == ["invalid"] * 3
    assert not (tmp_path / "ran").exists()


def test_a_task_shows_only_its_own_tools_and_a_withheld_one_later(tmp_path):
    (splits := tmp_path / "splits.json").write_text(
        '{"format": 1, "ids": {"test": ["multi_turn_miss_func_1"]}}'
    )
    replies = iter(
        [{"tool_calls": [{"id": "1", "type": "function", "function": {"name": "x", "arguments": "{}"}}]}]
    )
    with serving(lambda request: next(replies, "No.") if len(request["tools"]) < 99 else "Hi") as seen:
        env = {"name": "bfcl", "categories": ["miss_func"], "splits": str(splits)}
        evaluate(
            "seal",
            overrides={
                "env.name": "bfcl",
                "env": env,
                "harness.max_turns": 6,
                "model": {"name": "m", "url": seen.url},
            },
            out=tmp_path / "eval",
        )
    names = {tool["function"]["name"] for tool in seen.requests[-1]["tools"]}
    assert "cd" in names and not names & {"mv", "post_tweet"}
    turns = RunFolder(tmp_path / "eval").episodes("model")[0].turns
    assert " cd " in turns[1].seen and " mv " not in turns[1].seen and '"name": "mv"' in turns[3].seen


def test_seal_trains_on_bfcl(bfcl, tmp_path):
    tokenizer = tokenizer_for("qwen2_5")
    name = next(task.id for task in bfcl[1].values() if task.data["services"] == ["GorillaFileSystem"])
    plain_model("llama", vocab_size=len(tokenizer), max_position_embeddings=16384).save_pretrained(
        tmp_path / "m"
    )
    tokenizer.save_pretrained(tmp_path / "m")
    (splits := tmp_path / "splits.json").write_text(json.dumps({"format": 1, "ids": {"train": [name]}}))
    short = {tool.name: "" for tool in bfcl[0].tools}  # as this model reads a byte at a time
    settings = {"env.name": "bfcl", "env.splits": str(splits), "model.name": str(tmp_path / "m"), "steps": 1}
    settings |= {"eval.tasks": 0, "algorithm.tasks_per_step": 1, "algorithm.group_size": 2}
    train(
        "seal",
        overrides=settings
        | {"harness.tool_format": "line", "harness.max_turn_tokens": 2, "harness.tools": short},
        out=tmp_path / "run",
    )
    assert metrics_of(tmp_path / "run")[0]["labels/empty_turn_model_response"] == 1
    prompt = RunFolder(tmp_path / "run").episodes(1)[0].turns[0].observation[0].text
    assert "cd requires folder" in prompt and "post_tweet" not in prompt


def test_reasoning_gym_pays_full_marks_as_success_and_the_rest_as_shaping():
    settings = {"env.name": "reasoning_gym", "env.dataset": "chain_sum", "env.size": 40}
    report = check("quickstart", overrides=settings | {"check.tasks": 10})
    assert (report.reference_success, report.empty_success, report.ok) == (1, 0, True)
    task = next((env := ReasoningGym("spell_backward", {"min_word_len": 4, "max_word_len": 4}, 5)).tasks())
    half = scored(env, task, [Action(f"<answer>no</answer><answer>{task.data['answer'][:2]}00</answer>")])
    env.close()
    assert (half.success, half.shaping) == (0, {"partial": 0.5})


def test_reasoning_gyms_scorer_runs_a_models_text_only_in_the_sandbox(tmp_path):
    task = next((env := ReasoningGym("spiral_matrix", size=3)).tasks())
    numbers = f"[{task.data['answer'].replace(' ', ', ')}]"  # which only `eval` reads
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    scores = [
        scored(env, task, [Action(f"<answer>{answer}</answer>")]) for answer in (numbers, code, "exit()")
    ]
    assert not (tmp_path / "ran").exists() and [s.shaping["partial"] for s in scores] == [0.1, 0, 0]
    assert env.dataset.score_answer(numbers, task.data) == 0.1
    env.dataset.score_answer(code, task.data)
    env.close()
    assert (tmp_path / "ran").exists()  # as the package itself would have it


def test_a_scorer_whose_module_begins_in_a_circle_of_imports_starts_in_the_sandbox():
    task = next((env := ReasoningGym("gsm_symbolic", size=1)).tasks())
    score = scored(env, task, [Action(f"<answer>It is {task.data['answer']}</answer>")])
    env.close()
    assert score.success == 1


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"name": "bfcl", "categories": []}, "env.categories cannot be"),
        ({"name": "mcp", "command": "python shop.py"}, "env.command is a list"),
        ({"name": "mcp", "command": ["x"], "variables": ["sk-1"]}, "env.variables: (?!.*sk-1)"),
        ({"name": "openenv", "url": "http://127.0.0.1", "full_reward": 0}, "greater than 0"),
    ],
)
def test_an_options_bounds_hold(env, message):
    with pytest.raises(InputError, match=message):
        dry_run("quickstart", overrides={"env.name": env["name"], "env": env})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset": "chainsum"}, "Did you mean chain_sum"),
        ({"dataset": "chain_sum", "config": {"terms": 3}}, "It takes min_terms"),
        ({"dataset": "composite"}, "env.mix"),
    ],
)
def test_reasoning_gym_names_what_it_has(options, message):
    with pytest.raises(InputError, match=message):
        ReasoningGym(**options)


@pytest.fixture
def counting(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOWN", "yes")
    monkeypatch.setenv("HIDDEN", "no")
    tasks = write_jsonl(tmp_path / "t.jsonl", [{"question": "Count to 6.", "target": 6, "answer": "six"}])
    return {"env__command": COUNTER, "env__tasks": str(tasks), "env__variables": ["SHOWN"]}


def test_an_mcp_server_is_new_in_each_episode_and_can_score_its_own_state(counting):
    moves = [ToolCall("add", {"step": {"by": 2}, "times": 3}), "variable SHOWN", "variable HIDDEN", "done"]
    played = play_moves("mcp", moves, env__score_tool="score", **counting)
    assert [one.results[0] for one in played.exchanges[:2]] == ["6", "yes"] and played.solved
    assert played.exchanges[2].status == "tool_error"
    again = play_moves("mcp", ['add {"by":1}', "crash", "done"], env__score_tool="score", **counting)
    assert again.exchanges[0].results == ("1",)
    assert again.score is None and again.failure.part == "state"  # a server that dies is no failed episode
    add, *others = Mcp(COUNTER, variables=["SHOWN"], score_tool="score").tools
    assert add.parameters["step"]["properties"] == {"by": {"type": "integer"}} and add.optional == ["times"]
    assert [tool.name for tool in others] == ["variable", "crash"] and not add.irreversible


def test_an_mcp_server_behind_a_url_is_shared_and_so_its_writes_are_irreversible(counting):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with subprocess.Popen(
        [*COUNTER, str(port)], stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True
    ) as server:
        try:
            assert any("running on" in line for line in server.stderr)
            options = {
                "env__url": (url := f"http://127.0.0.1:{port}/mcp"),
                "env__tasks": counting["env__tasks"],
            }
            games = [play_moves("mcp", ['add {"by":1}', answer], **options) for answer in ("Six.", "five")]
        finally:
            server.kill()
    assert [(game.exchanges[0].results, game.solved) for game in games] == [(("1",), True), (("2",), False)]
    assert [tool.irreversible for tool in Mcp(url=url, only=["add", "variable"]).tools] == [True, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either env.command"),
        ({"url": "http://me:key@localhost/mcp"}, "no key in it"),
        ({"command": ["no-such-program"]}, "Cannot list the tools.*no-such-program.*Check env.command"),
        ({"command": [sys.executable, "-c", "raise SystemExit('no database')"]}, "failed: no database"),
        ({"command": COUNTER, "variables": ["NOT_SET_HERE"]}, "NOT_SET_HERE, which is not set"),
        ({"command": COUNTER, "variables": ["SHOWN"], "only": ["ad"]}, "Did you mean add"),
    ],
)
def test_a_faulty_mcp_server_is_named(counting, options, message):
    with pytest.raises(InputError, match=message):
        Mcp(**options)


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """An installed package, as pip leaves one."""
    (package := tmp_path / "site" / "orchard").mkdir(parents=True)
    (package / "__init__.py").write_text(
        "from sapwood import Credited\n"
        "from tests.support.envs import Parity as Pears\n"
        "GREEDY = {'credit': 'orchard:greedy', 'group_size': 2}\n"
        "def greedy(groups):\n"
        "    return [Credited(episode, 7.0) for group in groups for episode in group.episodes]\n"
    )
    (info := tmp_path / "site" / "orchard-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: orchard\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[sapwood.envs]\npears = orchard:Pears\nrotten = orchard.gone:Env\ndirectory = orchard:Pears\n"
        "[sapwood.algorithms]\ngreedy = orchard:GREEDY\nodd = orchard:greedy\n"
    )
    monkeypatch.syspath_prepend(tmp_path / "site")
    installed.cache_clear()
    yield
    installed.cache_clear()
    sys.modules.pop("orchard", None)


def test_a_package_adds_an_environment_and_an_algorithm(plugin, recipe, tmp_path):
    listed = json.loads(sapwood_here("list", "--json").stdout)
    assert "pears" in listed["envs"] and "greedy" in listed["algorithms"] and "orchard" not in sys.modules
    train(
        recipe, overrides={"env.name": "pears", "algorithm.name": "greedy", "steps": 1}, out=tmp_path / "run"
    )
    line = json.loads(RunFolder(tmp_path / "run").episodes_path(1).read_text().splitlines()[0])
    assert set(line["advantages"]) == {7.0}
    assert dry_run("quickstart")["env"]["hops"] == 2  # a built-in name cannot be taken
    for key, name, message in [
        ("env.name", "rotten", "from the package orchard, cannot be loaded"),
        ("env.name", "pear", "Did you mean pears"),
        ("env.name", "orchard:Plums", "has no Plums"),
        ("algorithm.name", "odd", "is no dict of keys"),
    ]:
        with pytest.raises(InputError, match=message):
            dry_run(recipe, overrides={key: name})
