"""Whole runs, and what they leave in the run folder."""

import json

import pytest
import torch
import transformers

from sapwood import InputError, RunError
from sapwood.config.loader import load_recipe
from sapwood.runs.folder import RunFolder
from sapwood.runs.records import read_episodes
from sapwood.train import train
from tests.support.chat import ENVS, tokenizer_for
from tests.support.models import plain_logprobs, plain_model
from tests.support.runs import at_step, files_of, history_of, metrics_of, sapwood, sapwood_here


def test_the_run_folder_holds_everything(recipe, tmp_path):
    out = tmp_path / "run"
    summary = train(recipe, out=out, overrides={"checkpoint.every": 1, "checkpoint.keep": 3})
    assert (summary.steps, summary.before.tasks, summary.model) == (4, 4, str(out / "model"))
    assert load_recipe(out / "recipe.yaml") == load_recipe(
        recipe, {"checkpoint.every": 1, "checkpoint.keep": 3}
    )
    manifest = json.loads((out / "run.json").read_text())
    assert manifest["format"] == 2
    assert {"tasks", "harness", "verifier", "state", "configuration", "algorithm"} < set(
        manifest["attempts"][0]["parts"]
    )
    assert list(RunFolder(out).checkpoints()) == [2, 3, 4]
    for line in metrics_of(out):
        episodes = read_episodes(out / "episodes" / f"step-{line['step']:06d}.jsonl")
        assert line["reward/mean"] == sum(episode.reward for episode in episodes) / 8
        assert (
            line["tokens/flat"]
            == sum(len(row.ids) for e in episodes for row in e.rows())
            > line["tokens/tree"]
        )
        assert {turn.policy_version for episode in episodes for turn in episode.turns} == {line["step"] - 1}
        assert line["grad_norm"] > 0 and line["time/step"] > 0 and line["logprob_gap/max"] < 1e-3


def test_in_bfloat16_sampler_and_learner_agree_and_the_adapters_are_merged_whole(recipe, tmp_path):
    overrides = {"model.lora_rank": 4, "model.dtype": "bfloat16", "learner.lr": 1e-6}
    summary = train(recipe, out=tmp_path / "run", overrides=overrides)
    assert all(line["logprob_gap/mean"] < 0.05 for line in metrics_of(tmp_path / "run"))
    weight = (
        transformers.AutoModelForCausalLM.from_pretrained(summary.model).model.layers[0].mlp.up_proj.weight
    )
    assert (weight != weight.bfloat16().float()).float().mean() > 0.5


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_the_saved_model_loads_in_plain_transformers_and_is_the_trained_one(
    recipe, tmp_path, toy_model, lora_rank
):
    summary = train(
        recipe, out=tmp_path / "run", overrides={"model.lora_rank": lora_rank, "algorithm.kl": 0.1}
    )
    row = read_episodes(tmp_path / "run" / "episodes" / "after.jsonl")[0].rows()[0]

    def gap(folder):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        return (plain_logprobs(model, row) - torch.tensor(row.sampler_logprobs)).abs().max()

    assert gap(summary.model) < 1e-3 < gap(toy_model)
    assert transformers.AutoTokenizer.from_pretrained(summary.model).chat_template


def test_a_hybrid_trains_on_flat_rows_and_says_so(recipe, tmp_path, caplog):
    tokenizer = tokenizer_for("qwen2_5")
    for part in (tokenizer, plain_model("olmo_hybrid", vocab_size=len(tokenizer))):
        part.save_pretrained(tmp_path / "hybrid")
    with caplog.at_level("INFO"):
        train(recipe, out=tmp_path / "run", overrides={"model.name": str(tmp_path / "hybrid"), "steps": 2})
    assert "flat rows, as it has linear_attention layers" in caplog.text
    assert all(line["logprob_gap/max"] < 1e-3 for line in metrics_of(tmp_path / "run"))


def test_a_slow_environment_holds_up_only_its_own_episode(recipe, tmp_path):
    journal = tmp_path / "journal"
    journal.touch()
    slow = {"env.name": f"{ENVS}:WaitsForTheOthers", "env.journal": str(journal), "rollout.call_timeout": 10}
    batch = {"steps": 1, "eval.tasks": 0, "algorithm.tasks_per_step": 8, "algorithm.group_size": 2}
    train(recipe, out=tmp_path / "run", overrides=slow | batch)
    (line,) = metrics_of(tmp_path / "run")
    assert (line["episodes/unscored"], line["episodes/retries"]) == (0, 0)


def test_an_existing_run_or_folder_is_never_overwritten(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = train(recipe, overrides={"steps": 1})
    before = files_of(tmp_path / "runs" / "toy")
    with pytest.raises(InputError, match="already holds a run"):
        train(recipe, out=first.out)
    with pytest.raises(InputError, match="not empty"):
        train(recipe, out=tmp_path, resume=True)
    assert train(recipe, overrides={"steps": 1}).out == str(tmp_path / "runs" / "toy-2")
    assert files_of(tmp_path / "runs" / "toy") == before


def test_two_processes_cannot_write_one_run(recipe, tmp_path):
    results, out = [], tmp_path / "run"
    train(
        recipe,
        out=out,
        on_step=at_step(1, lambda: results.append(sapwood("train", recipe, "--out", out, "--resume"))),
    )
    assert results[0].returncode == 2 and "Another process is writing" in results[0].stderr


def test_a_model_that_cannot_load_leaves_nothing_behind(recipe, tmp_path):
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match=r"model\.name: cannot load"):
        train(recipe, out=tmp_path / "run", overrides={"model.name": str(tmp_path / "empty")})
    assert not (tmp_path / "run").exists()


def test_secrets_stay_out_of_the_run_folder(recipe, tmp_path):
    train(recipe, out=tmp_path / "run", overrides={"env.api_key": "sk-very-secret", "steps": 1})
    assert not any(b"sk-very-secret" in content for content in files_of(tmp_path / "run").values())
    with pytest.raises(InputError, match=r"Pass --set env\.api_key="):
        train(tmp_path / "run" / "recipe.yaml", out=tmp_path / "again")


def test_a_lasting_outage_stops_the_run_and_is_never_a_reward(recipe, tmp_path):
    outage, out = tmp_path / "outage", tmp_path / "run"
    with pytest.raises(RunError, match="the grader is down") as caught:
        train(recipe, out=out, overrides={"env.outage": str(outage)}, on_step=at_step(1, outage.touch))
    assert caught.value.part == "verifier" and not (out / "summary.json").exists()
    assert [(line["reward/mean"], line["unscored/verifier"]) for line in metrics_of(out)[1:]] == [
        (None, 8)
    ] * 3


def test_a_run_with_a_step_still_owed_is_not_finished(recipe, tmp_path):
    outage, out = tmp_path / "outage", tmp_path / "run"
    overrides = {"env.outage": str(outage), "eval.tasks": 0}
    with pytest.raises(RunError, match="of the last step"):
        train(recipe, out=out, overrides=overrides, on_step=at_step(3, outage.touch))
    assert not (out / "summary.json").exists()


def test_an_outage_that_spares_a_lone_episode_stops_the_run_too(recipe, tmp_path):
    overrides = {"env.name": f"{ENVS}:Rationed", "rollout.retries": 0}
    with pytest.raises(RunError, match="Too few episodes in 3 steps"):
        train(recipe, out=tmp_path / "run", overrides=overrides)


def test_resuming_after_an_outage_does_the_lost_steps_again(recipe, tmp_path):
    outage, out = tmp_path / "outage", tmp_path / "run"
    overrides = {"env.outage": str(outage), "checkpoint.every": 1}
    with pytest.raises(RunError):
        train(recipe, out=out, overrides=overrides, on_step=at_step(1, outage.touch))
    outage.unlink()
    train(recipe, out=out, overrides=overrides, resume=True)
    train(recipe, out=tmp_path / "unbroken", overrides=overrides)
    assert history_of(out) == history_of(tmp_path / "unbroken")


@pytest.mark.parametrize(("treatment", "dropped"), [("score", 0), ("drop", 8)])
def test_truncation_is_warned_of_at_once_and_its_treatment_is_a_setting(
    recipe, tmp_path, caplog, treatment, dropped
):
    overrides = {"env.name": f"{ENVS}:Chat", "algorithm.truncated": treatment, "steps": 1}
    train(recipe, out=tmp_path / "run", overrides=overrides)
    (line,) = metrics_of(tmp_path / "run")
    assert "truncation (harness)" in caplog.text and "harness.max_turn_tokens=12" in caplog.text
    assert (line["ended/token_cap"], line["malformed/cut"], line["grad_norm"]) == (1, 8, 0)
    assert line["episodes/dropped_truncated"] == dropped


@pytest.mark.parametrize(("env", "shares"), [("Lenient", (1, 0)), ("Graded", (0, 1))])
def test_all_fail_and_all_pass_groups_are_told_apart(recipe, tmp_path, caplog, env, shares):
    overrides = {"env.name": f"{ENVS}:{env}", "steps": 6} | (
        {"env.verdict": "shaped"} if env == "Graded" else {}
    )
    train(recipe, out=tmp_path / "run", overrides=overrides)
    assert {(line["groups/all_fail"], line["groups/all_pass"]) for line in metrics_of(tmp_path / "run")} == {
        shares
    }
    assert ("all_fail_groups" in caplog.text, "all_pass_groups" in caplog.text) == shares


@pytest.mark.integration
def test_with_json_standard_output_is_one_object(recipe, tmp_path):
    done = sapwood("train", recipe, "--out", tmp_path / "run", "--json")
    result = json.loads(done.stdout)
    assert (done.returncode, result["steps"], result["model"]) == (0, 4, str(tmp_path / "run" / "model"))
    assert result["seconds"] > 0 and all(0 <= result[name]["success"] <= 1 for name in ("before", "after"))
    assert "noise on standard output" in done.stderr and "step 4/4  reward" in done.stderr


def test_a_person_sees_both_results_and_episodes_as_plain_text(recipe, tmp_path):
    done = sapwood_here("train", recipe, "--out", tmp_path / "run")
    assert (
        "Before training, on task" in done.stdout
        and "Success on 4 held-out tasks (95% interval)" in done.stdout
    )
    assert r"hello \x1b[2J[bold]" in done.stdout and "\x1b" not in done.stdout
