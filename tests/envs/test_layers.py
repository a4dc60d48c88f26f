"""Layers change how an environment plays, and never what counts as solved."""

import random
import re

import pytest

from sapwood import InputError
from sapwood.config.loader import load_recipe
from sapwood.envs.layers.advice import REPAIRS
from sapwood.evolve import gate
from sapwood.rollout.harnesses import local_harness
from sapwood.rollout.runner import Runner
from sapwood.rollout.task_order import RolloutRequest
from sapwood.runtime.lifecycle import open_run
from sapwood.train import dry_run, train
from tests.support.chat import ENVS, Scripted, recipe_for, tokenizer_for
from tests.support.runs import all_episodes, largest_gap, metrics_of

START = {"kind": "start", "moves": ["echo there"]}
BLOCK = {"kind": "block", "contains": "done", "message": "Not yet."}
HINT = {"kind": "observation", "append": "Say done."}
ERRORS = {"kind": "errors", "rate": 0.5}
LINK = {"kind": "link"}


def play(layers, replies, *, env="Tools", step=1, groups=1, size=1, task=0, **overrides):
    recipe = recipe_for(env, layers=layers, **overrides)
    with open_run(recipe) as run:
        (loaded_env,) = run.envs
        harness = local_harness(loaded_env, recipe.harness, tokenizer_for("qwen2_5"), Scripted(replies), 4096)
        runner = Runner({"": harness}, run.pools, recipe.rollout, stacks=run.stacks)
        task = loaded_env.tasks.tasks[task]
        plan = [
            RolloutRequest(f"{g}.{n}", str(g), task, 10 * g + n, step=step)
            for g in range(groups)
            for n in range(size)
        ]
        return run.wait(runner.play_evaluation(plan, 1.0))


def test_a_start_is_history_that_is_not_trained_and_takes_no_turn():
    (episode,) = play([START], ["done"], harness__max_turns=1)
    assert [message.text for message in episode.turns[0].observation[-3:]] == ["hello", "echo there", "there"]
    assert (episode.solved, episode.sampled_tokens, episode.layers) == (True, 2, ("0.start",))


def test_a_start_leaves_the_end_of_the_reference_solution():
    with open_run(load_recipe("quickstart", {"layers": [{"kind": "start", "leave": 1}]})) as run:
        task = run.envs[0].tasks.tasks[0]

        async def opening():
            async with run.stacks[""].wrap(task, "g", 1, 0, lambda told: [told.move]).opener(task) as env:
                return await env.reset(0)

        assert list(run.wait(opening())[1:]) == run.envs[0].tasks.env.reference(task)[:-1]


def test_a_start_that_would_solve_the_task_is_not_made(caplog):
    (episode,) = play([{"kind": "start", "moves": ["done"]}], ["echo x"])
    assert (episode.reward, episode.turns[0].seen) == (0, "hello") and "end or solve" in caplog.text


def test_nor_do_starts_solve_it_together_or_with_a_lucky_seed():
    starts = [{"kind": "start", "moves": [f"echo {text}"]} for text in "ba"]
    episodes = play(starts, ["done"], env="Checklist", size=4)
    assert [(episode.reward, episode.turns[0].seen) for episode in episodes] == [(0, "a"), (0, "hello")] * 2


def test_a_start_is_made_on_the_bare_environment_and_for_the_first_task_alone():
    (episode,) = play([BLOCK | {"before_turn": 2}, LINK, START], ["done"])
    assert episode.layers == ("2.start", "0.block", "1.link")
    assert episode.results[:2] == ["Not yet.", "hello"]


def test_a_task_that_a_link_never_reaches_passes_no_assertion():
    (episode,) = play([LINK], ["echo a", "echo b"], env="Checklist")
    assert (episode.score.success, episode.score.assertions) == (0, {"a": False})


def test_a_blocked_or_failed_action_never_reaches_the_environment(tmp_path):
    (episode,) = play([BLOCK | {"before_turn": 3}], ["done"], env__journal=str(tmp_path / "blocked"))
    assert (episode.results[:2], episode.solved) == (["Not yet."] * 2, True)
    assert (tmp_path / "blocked").read_text().count("step") == 1
    episodes = play([ERRORS], ["echo x"], groups=20, env__journal=str(tmp_path / "failed"))
    statuses = [turn.status for episode in episodes for turn in episode.turns]
    assert 60 < statuses.count("ok") == (tmp_path / "failed").read_text().count("step") < 100


def test_layers_stack_with_the_first_innermost():
    hint = HINT | {"status": "invalid", "contains": "Not", "replace": "Never"}
    assert play([BLOCK, hint], ["echo Not", "done"])[0].results[:2] == ["Not", "Never yet. Say done."]
    assert play([hint, BLOCK], ["done"])[0].results[0] == "Not yet."


@pytest.mark.parametrize(
    ("replies", "solved"), [(["done"], True), (["done", "echo x"], False), (["echo x"], False)]
)
def test_linked_tasks_must_both_be_solved_and_each_is_closed(replies, solved, tmp_path):
    (episode,) = play([LINK], replies, env__journal=str(tmp_path / "journal"))
    assert episode.solved == solved and (episode.results[0] == "hello") == (replies[0] == "done")
    assert (tmp_path / "journal").read_text().count("close") == 1 + (replies[0] == "done")


def test_an_example_comes_first_and_a_note_before_the_task_and_no_task_is_its_own_example():
    layers = [{"kind": "example"}, {"kind": "note", "text": "Repeat."}]
    for task, example in [(1, ["hello", "echoA"]), (0, [])]:
        (episode,) = play(layers, ["done"], env="Lock", env__length=1, task=task)
        assert [message.text for message in episode.turns[0].observation[1:]] == [
            *example,
            "Repeat.\n\nhello",
        ]


def test_hints_name_what_is_required_and_follow_malformed_and_invalid_calls():
    (episode,) = play([BLOCK, {"kind": "hints"}], ["shout", "done", "echo x"])
    (plain,) = play([], ["done"])
    told, task = (message.text for message in episode.turns[0].observation)
    assert (told, task) == (f"{plain.turns[0].observation[0].text}\n\necho requires text.", "hello")
    assert episode.results[0].endswith(REPAIRS["unknown_tool"])
    assert episode.results[1:3] == [f"Not yet. {REPAIRS['invalid']}", "x"]


def test_variants_share_the_groups_out_and_never_deal_a_held_out_task():
    layers = [{"kind": "variant", "options": {"length": length}, "share": 0.5} for length in (1, 2)]
    episodes = play(layers, ["done"], env="Lock", groups=30, size=2)
    assert {(e.layers, e.task.data["length"]) for e in episodes} == {(("0.variant",), 1), (("1.variant",), 2)}
    assert len({(episode.group_id, episode.task.id) for episode in episodes}) == 30
    # With 9 training tasks, those that are held out among 5 would be dealt.
    episodes = play([{"kind": "variant", "options": {"size": 9}}], ["done"], env="Parity", groups=30)
    assert {episode.task.data["n"] for episode in episodes} == set(range(5))


def test_a_layer_is_for_whole_groups_its_tasks_and_its_steps():
    episodes = play([HINT | {"share": 0.5}], ["done"], groups=20, size=3)
    assert len({(episode.group_id, episode.layers) for episode in episodes}) == 20
    assert {episode.layers for episode in episodes} == {(), ("0.observation",)}
    layers = [HINT | {"since": 2, "until": 2}, HINT | {"tasks": ["1"]}, BLOCK | {"train_only": False}]
    names = [play(layers, ["done"], step=step)[0].layers for step in (1, 2, 3, None)]
    assert names == [("2.block",), ("0.observation", "2.block"), ("2.block",), ("2.block",)]


@pytest.mark.parametrize("seed", range(12))
def test_no_stack_of_layers_scores_for_a_model_that_does_not_solve_the_task(seed):
    rng = random.Random(seed)
    advice = [
        {"kind": "note", "text": "done"},
        {"kind": "hints"},
        {"kind": "variant", "options": {"answer": "done"}},
    ]
    cheats = [{"kind": "start", "moves": ["echo x", "done"]}, HINT | {"contains": "x", "replace": "done"}]
    layers = rng.choices([START, BLOCK, HINT, ERRORS, LINK, *advice, *cheats], k=rng.randint(1, 5))
    assert {episode.reward for episode in play(layers, ["echo x"], groups=3)} == {0}


def test_training_has_its_layers_forks_replay_them_and_evaluation_has_none(recipe, tmp_path):
    layers = [{"kind": "start", "moves": ["hello"]}, ERRORS]
    train(
        recipe, out=tmp_path / "run", overrides={"layers": layers, "algorithm.name": "tree_grpo", "steps": 2}
    )
    episodes = all_episodes(tmp_path / "run")
    assert all(episode.score for episode in episodes)
    assert any(episode.branch for episode in episodes)
    assert largest_gap(tmp_path / "run") < 1e-3
    metrics = metrics_of(tmp_path / "run")[0]
    assert metrics["layers/0.start"] == 1 and 0 < metrics["actions/tool_error"] < 1
    evaluated = (tmp_path / "run/episodes/after.jsonl").read_text()
    assert '"layers":[]' in evaluated and "0.start" not in evaluated
    assert load_recipe(tmp_path / "run/recipe.yaml").layers == load_recipe(recipe, {"layers": layers}).layers


def test_the_gate_scores_no_candidate_under_its_own_layers(toy_model):
    with pytest.raises(InputError, match="needs `steps`"):
        gate(
            "quickstart",
            {"easier": {"layers": [BLOCK | {"train_only": False}]}},
            overrides={"model.name": str(toy_model)},
        )


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ({"kind": "strat"}, "Did you mean start?"),
        ({}, "Choose from: block"),
        ({"kind": "start"}, "either leave"),
        ({"kind": "start", "leave": 0}, "layers.0.leave cannot be 0"),
        ({"kind": "start", "leave": 1}, "has none"),
        ({"kind": "start", "moves": ["shout"]}, "malformed call"),
        (START | {"train_only": False}, "helps the model"),
        (ERRORS | {"rat": 0.1}, "unknown key layers.0.rat. Did you mean rate?"),
        (ERRORS | {"tools": ["eco"]}, "Did you mean echo?"),
        (LINK | {"tasks": ["99"]}, "no task 99"),
        (LINK | {"env": "other"}, "no member other"),
        ({"kind": "example"}, "has none"),
        (LINK | {"since": 3, "until": 2}, "swap them"),
        ({"kind": "variant", "options": {"anser": "x"}}, "layers.0: Unknown key env.anser"),
        ({"kind": "block"}, "layers.0.contains is missing"),
    ],
    ids=str,
)
def test_a_layer_that_cannot_work_is_refused_with_its_fix(recipe, layer, message):
    with pytest.raises(InputError, match=re.escape(message)):
        dry_run(recipe, overrides={"env.name": f"{ENVS}:Tools", "layers": [layer]})


@pytest.mark.parametrize("wean", [True, False])
def test_weaning_imitates_without_the_help_what_was_solved_with_it(lock, tmp_path, wean):
    layers = [{"kind": "note", "text": "again again", "wean": wean}]
    train(lock, out=tmp_path / "run", overrides={"layers": layers, "env.length": 1, "steps": 1})
    episodes = all_episodes(tmp_path / "run")
    unaided = {episode.id: episode for episode in episodes if episode.layers == ("weaned",)}
    solved = [episode for episode in episodes if episode.layers == ("0.note",) and episode.solved]
    distilled = solved if wean else []
    assert 0 < len(solved) < 16 and len(unaided) == len(distilled)
    assert ("weaning/loss" in metrics_of(tmp_path / "run")[0]) == wean
    for helped in distilled:
        (unaided_turn,) = unaided[f"{helped.id}.0"].turns
        (helped_turn,) = helped.turns
        assert unaided_turn.reply == helped_turn.reply
        assert "again again" not in str(unaided_turn.observation)
        assert "again again" in str(helped_turn.observation)
