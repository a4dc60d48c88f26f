"""vLLM and SGLang as samplers, against a stand-in that speaks their contracts."""

import socket

import pytest
import torch
import transformers

from sapwood import InputError, RunError
from sapwood.doctor.advice import advise
from sapwood.doctor.remedies import MATCH_SAMPLER
from sapwood.model.affinity import Affinity
from sapwood.train import train
from tests.support.adapters import make_adapter
from tests.support.chat import Scripted, play, tokenizer_for
from tests.support.inference import inference_server
from tests.support.runs import episodes_of, metrics_of

pytestmark = pytest.mark.integration

SETTINGS = {"rollout.temperature": 0.7, "eval.tasks": 2, "learner.lr": 1e-2, "steps": 3}


@pytest.mark.parametrize(("lora_rank", "staleness"), [(0, 0), (4, 0), (0, 1), (4, 1)])
@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_servers_sample_each_step_from_its_weights(recipe, toy_model, tmp_path, kind, lora_rank, staleness):
    shared = tmp_path / "shared"
    shared.mkdir()
    with inference_server(toy_model) as first, inference_server(toy_model) as second:
        sampler = {"server": kind, "urls": [first.url, f"{second.url}/v1"], "folder": str(shared)}
        changes = {"sampler": sampler, "model.lora_rank": lora_rank, "algorithm.staleness": staleness}
        train(recipe, out=tmp_path / "run", overrides=SETTINGS | changes)
    lines = metrics_of(tmp_path / "run")
    gaps = [line["logprob_gap/max"] for line in lines if line["logprob_gap/max"] is not None]
    assert max(gaps) < 1e-3 and (staleness or len(gaps) == 3)
    assert all(line["update/importance"] == pytest.approx(1, abs=staleness or 1e-3) for line in lines)
    assert max(turn.policy_version for e in episodes_of(tmp_path / "run")[3] for turn in e.turns) > 0
    assert min(len(first.prompts), len(second.prompts)) > 30
    assert (first.adapters, list(shared.iterdir())) == ({}, [])


@pytest.mark.parametrize(
    ("fault", "changes", "message"),
    [
        ("raw", {}, "before the temperature.*processed_logprobs"),
        ("raw", {"sampler.server": "sglang"}, "before the temperature.*SGLANG_RETURN_ORIGINAL_LOGPROB"),
        ("deaf", {}, "samples from its old ones"),
        ("deaf", {"model.lora_rank": 4}, "samples from its old ones"),
        ("stale cache", {}, "stale cache"),
        ("stale cache", {"model.lora_rank": 4}, "stale cache"),
        ("short", {}, "one finite log-prob for each token"),
        ("no updates", {}, "VLLM_SERVER_DEV_MODE"),
        ("other model", {"model.lora_rank": 4}, "Have it serve"),
    ],
)
def test_a_server_that_disagrees_stops_the_run_with_the_reason(
    recipe, toy_model, tmp_path, fault, changes, message
):
    with inference_server(toy_model, fault) as server, pytest.raises(InputError, match=message):
        if fault == "other model":
            server.model.lm_head.weight.data *= 2
        sampler = {"sampler.server": "vllm", "sampler.urls": server.url}
        train(recipe, out=tmp_path / "run", overrides=SETTINGS | sampler | changes)
    assert not (tmp_path / "run").exists()


def train_on(server, recipe, out, on_step=None, **changes):
    sampler = {"sampler.server": "vllm", "sampler.urls": server.url, "eval.tasks": 0}
    overrides = SETTINGS | sampler | {key.replace("__", "."): value for key, value in changes.items()}
    return train(recipe, out=out, overrides=overrides, on_step=on_step)


@pytest.mark.parametrize("tolerance", [None, 1.0])
@pytest.mark.parametrize("fault", ["bfloat16", "rounds to bfloat16", "rounds to float16"])
def test_a_server_that_would_round_updates_away_is_refused(recipe, toy_model, tmp_path, fault, tolerance):
    narrow = transformers.AutoModelForCausalLM.from_pretrained(toy_model, dtype=torch.bfloat16)
    stored = tmp_path / "stored"
    narrow.save_pretrained(stored)  # as most are, so that rounding changes nothing yet
    tokenizer_for("qwen2_5").save_pretrained(stored)
    message = rf"\b{fault.split()[-1]}.*--dtype float32"
    with inference_server(stored, fault) as server, pytest.raises(InputError, match=message):
        train_on(server, recipe, tmp_path / "run", model__name=str(stored), sampler__tolerance=tolerance)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("changes", [{"model__dtype": "bfloat16"}, {"model__lora_rank": 4}], ids=str)
def test_a_bfloat16_server_suits_a_bfloat16_learner_or_an_adapter(recipe, toy_model, tmp_path, changes):
    with inference_server(toy_model, "bfloat16") as server:
        train_on(server, recipe, tmp_path / "run", learner__lr=1e-4, **changes)
    assert max(line["logprob_gap/mean"] for line in metrics_of(tmp_path / "run")) < 0.05


@pytest.mark.parametrize("staleness", [0, 1])
@pytest.mark.parametrize("fault", ["bfloat16", "deaf"])
def test_a_server_that_drifts_stops_the_run_at_once(recipe, toy_model, tmp_path, fault, staleness):
    with inference_server(toy_model) as server, pytest.raises(RunError, match=r"--dtype float32.*--resume"):

        def spoil(_):
            server.fault = fault

        train_on(server, recipe, tmp_path / "run", spoil, steps=8, algorithm__staleness=staleness)
    assert len(metrics_of(tmp_path / "run")) <= 3


def test_the_doctor_blames_the_servers_type_and_not_the_learners():
    fix, settings = advise(MATCH_SAMPLER, "sapwood", {"sampler.server": "vllm", "model.dtype": "auto"})
    assert "--dtype" in fix and not settings
    assert advise(MATCH_SAMPLER, "sapwood", {"sampler.server": None})[1]["model.dtype"] == "float32"


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_server_of_the_base_samples_with_the_starting_adapter(recipe, toy_model, tmp_path, lora_rank):
    adapter = tmp_path / "adapter"
    make_adapter(toy_model, adapter)
    with inference_server(toy_model) as server:
        train_on(server, recipe, tmp_path / "run", model__name=str(adapter), model__lora_rank=lora_rank)
    assert max(line["logprob_gap/max"] for line in metrics_of(tmp_path / "run")) < 1e-3


def test_a_server_that_is_down_is_named(recipe, tmp_path):
    with socket.socket() as not_listening, pytest.raises(InputError, match="Is it up"):
        not_listening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{not_listening.getsockname()[1]}"
        train(recipe, out=tmp_path / "run", overrides={"sampler": {"server": "vllm", "urls": url}})


def test_a_request_names_its_group():
    sampler = Scripted(["again", "done"])
    play("Chat", sampler, count=2)
    assert sorted(request.group for request in sampler.requests) == ["eval.0"] * 2 + ["eval.1"] * 2


def test_a_group_stays_with_its_sampler_while_that_lives():
    affinity = Affinity()
    assert [affinity.route(group, ["x", "y"]) for group in "abcabc"] == list("xyxxyx")
    assert [affinity.route(group, ["y", "z"]) for group in "bab"][::2] == ["y", "y"]
