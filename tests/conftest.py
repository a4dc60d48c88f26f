import gc
import os
import shutil

import pytest

from sapwood.core import redaction
from tests.support.optional import MAY_SKIP, lacking, need_one_of

pytest_plugins = ["tests.support.skips"]


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SAPWOOD_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def no_waiting_for_the_disk():
    """Only a loss of power would show the difference."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(autouse=True)
def no_secrets_of_earlier_tests(monkeypatch):
    monkeypatch.setattr(redaction, "_given", frozenset())
    monkeypatch.setattr(redaction, "_doubtful", frozenset())
    monkeypatch.setattr(redaction, "_named_variables", frozenset())


def pytest_configure():
    """Without a GPU, its kernels run in Triton's interpreter."""
    if not shutil.which("nvidia-smi"):
        os.environ["TRITON_INTERPRET"] = "1"


def pytest_collection_modifyitems(items):
    """The longest files go first, or one worker would be left to finish them alone."""
    longest = ("test_docs.py", "test_ray.py", "test_tiny.py", "test_world_checks.py")
    items.sort(key=lambda item: item.path.name not in longest)


def pytest_collection_finish():
    """Walking the objects of torch and transformers again and again would take a tenth of the run."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")
    for mark in item.iter_markers("program"):
        for name in mark.args:
            need_one_of(name)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Very many tests reach the sandbox, so those that stop for lack of one are known by the error."""
    report = yield
    said = (report.longreprtext, report.caplog, report.capstderr) if report.failed and MAY_SKIP else ()
    if any("Model-written code needs" in text for text in said) and not shutil.which("bwrap"):
        report.outcome, report.longrepr = "skipped", (str(item.path), 0, "needs the program bwrap")
    return report


@pytest.fixture(scope="session")
def toy_model(tmp_path_factory):
    """The folder of an untrained model, with a real chat template."""
    from tests.support.chat import tokenizer_for
    from tests.support.models import plain_model

    folder, tokenizer = tmp_path_factory.mktemp("toy"), tokenizer_for("qwen2_5")
    plain_model("llama", vocab_size=len(tokenizer), max_position_embeddings=2048).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def recipe(toy_model, tmp_path):
    """A recipe file for four quick steps, which cross the end of an epoch."""
    from tests.support.chat import ENVS

    path = tmp_path / "toy.toml"
    path.write_text(
        f"""
        steps = 4
        model.name = '{toy_model}'
        env.name = '{ENVS}:Parity'
        harness = {{ max_turns = 2, max_turn_tokens = 3 }}
        algorithm = {{ tasks_per_step = 2, group_size = 4 }}
        learner = {{ lr = 1e-3, schedule = "linear" }}
        checkpoint.every = 2
        rollout.isolation = "thread"
        """
    )
    return path


@pytest.fixture
def lock(toy_model, tmp_path):
    """A recipe that never meets a success, and that learns in three steps once it does."""
    from tests.support.chat import ENVS

    path = tmp_path / "lock.toml"
    path.write_text(
        f"""
        steps = 6
        model.name = '{toy_model}'
        env.name = '{ENVS}:Lock'
        harness = {{ allowed_actions = true, max_turns = 5, max_turn_tokens = 3 }}
        algorithm = {{ tasks_per_step = 4, group_size = 4 }}
        learner.lr = 3e-3
        eval.tasks = 8
        rollout.isolation = "thread"
        evolve = {{ proposer = "envrigger", tasks = 4, steps = 3, pairs = 3, candidates = 1, share = 1 }}
        """
    )
    return path


@pytest.fixture
def with_kernels():
    """For a test of the CPU's compiled kernels."""
    from sapwood.model.cpu import kernels

    if not kernels.are_available():
        lacking("a C compiler")
