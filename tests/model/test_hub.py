"""Models from the Hub: revisions, the commit that a run keeps to, and gates."""

import json
import shutil

import huggingface_hub
import peft
import pytest
import torch
import transformers

from sapwood import InputError
from sapwood.config.models import ModelSettings
from sapwood.model.loader import load_model, load_processor
from sapwood.runtime import placement
from sapwood.train import evaluate, export, train
from tests.support.adapters import logits_of, make_adapter
from tests.support.hub import Repository, hub_of
from tests.support.runs import history_of, metrics_of
from tests.support.server import on_loopback

NAME = "someone/toy"


@pytest.fixture
def repositories(tmp_path, monkeypatch):
    repositories = {}
    constants = huggingface_hub.constants
    with on_loopback(hub_of(repositories)) as url:
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
        monkeypatch.setattr(transformers.utils.hub, "_hf_api", None, raising=False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        yield repositories


@pytest.fixture
def repository(repositories, toy_model):
    repositories[NAME] = Repository()
    repositories[NAME].push(toy_model)
    return repositories[NAME]


@pytest.fixture(scope="module")
def later_model(toy_model, tmp_path_factory):
    """It has other weights and another chat template."""
    folder = shutil.copytree(toy_model, tmp_path_factory.mktemp("later") / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(toy_model)
    model.lm_head.weight.data *= -1
    model.save_pretrained(folder)
    template = folder / "chat_template.jinja"
    template.write_text("{# later #}" + template.read_text())
    return folder


def loaded(name=NAME, **settings):
    return load_model(ModelSettings(name=str(name), **settings), torch.float32)


def commits_of(run):
    return [attempt["commits"] for attempt in json.loads((run / "run.json").read_text())["attempts"]]


def test_a_revision_chooses_the_weights_and_the_template(repository, toy_model, later_model):
    first = repository.branches["v1"] = repository.branches["main"]
    repository.push(later_model)
    for revision, folder in [("v1", toy_model), (first, toy_model), (None, later_model)]:
        ours = loaded(revision=revision)
        assert ours.digest == loaded(folder).digest
        alone = load_processor(ModelSettings(name=NAME, revision=revision))
        assert (
            ours.processor.chat_template
            == alone.chat_template
            == (folder / "chat_template.jinja").read_text()
        )


@pytest.mark.integration
def test_an_adapters_revision_is_its_own_and_not_its_bases(repositories, repository, tmp_path):
    repositories["someone/adapter"] = adapter = Repository()
    expected = make_adapter(NAME, tmp_path / "first", r=2)
    make_adapter(NAME, tmp_path / "second", r=4)
    adapter.push(tmp_path / "first", "v1")
    adapter.push(tmp_path / "second")
    assert torch.allclose(logits_of(loaded("someone/adapter", revision="v1").model), expected, atol=1e-4)


@pytest.mark.integration
def test_a_run_keeps_to_its_commit_when_the_branch_moves(repository, recipe, later_model, tmp_path):
    first = repository.branches["main"]
    keys = {
        "model.name": NAME,
        "model.lora_rank": 2,
        "learner.schedule": "constant",
        "checkpoint.best": False,
    }
    train(recipe, overrides=keys, out=tmp_path / "whole")
    train(recipe, overrides=keys | {"steps": 2}, out=tmp_path / "run")
    later = repository.push(later_model)
    shutil.rmtree(tmp_path / "hub")  # as on another machine
    train(recipe, overrides=keys, out=tmp_path / "run", resume=True)
    assert commits_of(tmp_path / "run") == [{f"{NAME}@main": first}] * 2
    assert history_of(tmp_path / "run") == history_of(tmp_path / "whole")

    exported = export(tmp_path / "run", tmp_path / "export")
    merged = transformers.AutoModelForCausalLM.from_pretrained(exported.model)
    with_peft = peft.AutoPeftModelForCausalLM.from_pretrained(exported.adapter)
    assert torch.allclose(logits_of(with_peft), logits_of(merged), atol=1e-4)

    keys = {"model.name": NAME, "eval.against": {"name": NAME, "revision": first}}
    report = evaluate(recipe, overrides=keys, out=tmp_path / "eval")
    assert (report.commit, report.against.commit) == (later, first)


@pytest.mark.integration
def test_a_run_without_a_recorded_commit_resumes(repository, recipe, later_model, tmp_path):
    first = repository.branches["main"]
    run = tmp_path / "run"

    def resume_without_commits(steps, **keys):
        manifest = json.loads((run / "run.json").read_text())
        del manifest["attempts"][-1]["commits"]
        (run / "run.json").write_text(json.dumps(manifest))
        train(recipe, overrides={"model.name": NAME, "steps": steps} | keys, out=run, resume=True)

    train(recipe, overrides={"model.name": NAME, "steps": 1}, out=run)
    resume_without_commits(2)
    repository.push(later_model)
    with pytest.raises(InputError, match=r"another model.*model\.revision"):
        resume_without_commits(3)
    train(recipe, overrides={"model.name": NAME, "model.revision": first, "steps": 3}, out=run, resume=True)
    assert len(metrics_of(run)) == 3


@pytest.mark.integration
def test_a_judge_keeps_to_its_commit_too(repository, recipe, later_model, tmp_path):
    first = repository.branches["main"]
    (tmp_path / "env.py").write_text(
        "from sapwood import ChatModel\nfrom tests.support.envs import Parity\n"
        "class Judged(Parity):\n    def __init__(self, judge: ChatModel):\n        super().__init__()\n"
    )
    keys = {"env.name": f"{tmp_path}/env.py:Judged", "env.judge": NAME}
    train(recipe, overrides=keys | {"steps": 1}, out=tmp_path / "run")
    repository.push(later_model)
    train(recipe, overrides=keys | {"steps": 2}, out=tmp_path / "run", resume=True)
    assert commits_of(tmp_path / "run") == [{f"{NAME}@main": first}] * 2
    assert [path.name for path in (tmp_path / "hub").glob("*/snapshots/*")] == [first]


def test_other_processes_are_given_the_commit_and_not_the_branch(repository, recipe, tmp_path, monkeypatch):
    def start_learners(model, *_, **__):
        raise InputError(f"learners load {model.revision}")

    monkeypatch.setattr(placement, "_start_learners", start_learners)
    with pytest.raises(InputError, match=f"learners load {repository.branches['main']}"):
        train(recipe, overrides={"model.name": NAME, "cluster.learners": 2}, out=tmp_path / "run")


@pytest.mark.parametrize(
    ("token", "steps"),
    [(None, "not logged in.*someone/toy.*hf auth login"), ("hf_other", "no access.*someone/toy.*whoami")],
)
def test_a_gated_model_gives_the_steps_and_loads_after_them(repository, monkeypatch, token, steps):
    repository.token = "hf_granted"
    if token:
        monkeypatch.setenv("HF_TOKEN", token)
    for load in (loaded, lambda: load_processor(ModelSettings(name=NAME))):
        with pytest.raises(InputError, match=steps):
            load()
    monkeypatch.setenv("HF_TOKEN", "hf_granted")
    assert loaded().model.config.model_type == "llama"


def test_a_wrong_revision_and_a_private_model_are_told_apart(repository):
    with pytest.raises(InputError, match="no such revision"):
        loaded(revision="v9")
    with pytest.raises(InputError, match=r"no such model.*private.*hf auth login"):
        loaded("someone/hidden")
