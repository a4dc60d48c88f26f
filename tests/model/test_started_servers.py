"""A server that the run starts: a stand-in, installed under the real ones' names."""

import dataclasses
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from sapwood import InputError, RunError
from sapwood.config.loader import load_recipe
from sapwood.model.servers import launch
from sapwood.model.servers.commands import ServerNeeds, vllm_command
from sapwood.model.servers.process import ServerProcess
from sapwood.runtime.local_agent import _context_limit
from sapwood.train import train
from tests.support.runs import metrics_of

MODULES = {"vllm": "vllm/entrypoints/openai/api_server.py", "sglang": "sglang/launch_server.py"}
STAND_IN = "from tests.support.inference import serve_as_a_program\nserve_as_a_program()"
SETTINGS = {"eval.tasks": 0, "learner.lr": 1e-2, "steps": 2}


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(kind, source=STAND_IN):
        module = tmp_path / "site" / MODULES[kind]
        module.parent.mkdir(parents=True)
        module.write_text(source)
        paths = [tmp_path / "site", Path(__file__).parents[2]]
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, paths)), prepend=os.pathsep)
        return SETTINGS | {"sampler.server": kind, "sampler.flags": ["--journal", str(tmp_path / "journal")]}

    return install


def have_ended(pids):
    def is_running(pid):
        return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 10
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(is_running, pids))


@pytest.mark.integration
@pytest.mark.parametrize(("kind", "lora_rank"), [("vllm", 4), ("sglang", 0)])
def test_a_run_starts_its_server_with_a_key_and_ends_it(
    recipe, install, tmp_path, kind, lora_rank, monkeypatch
):
    # As on one GPU, where vLLM sleeps. The stand-in refuses to sample then.
    monkeypatch.setattr(
        launch, "ServerNeeds", lambda **needs: ServerNeeds(**needs | {"sleeps": kind == "vllm"})
    )
    sleeps = []

    def note_sleeps(_):
        (log,) = Path(os.environ["SAPWOOD_CACHE"], "servers").glob(f"{kind}-{os.getpid()}-*")
        sleeps.append(log.read_text().count("/sleep"))

    overrides = install(kind) | {"model.lora_rank": lora_rank}
    train(recipe, out=tmp_path / "run", overrides=overrides, on_step=note_sleeps)
    assert max(line["logprob_gap/max"] for line in metrics_of(tmp_path / "run")) < 1e-3
    assert sleeps == ([1, 2] if kind == "vllm" else [0, 0])
    journal = json.loads((tmp_path / "journal").read_text())
    assert have_ended(journal["pids"]) and "127.0.0.1" in journal["argv"]
    files = [file for file in (tmp_path / "run").rglob("*") if file.is_file()]
    assert journal["key"] not in journal["argv"]
    assert not [file for file in files if journal["key"].encode() in file.read_bytes()]


@pytest.mark.integration
def test_a_server_that_dies_stops_the_run_with_its_own_error(recipe, install, tmp_path, monkeypatch):
    monkeypatch.setattr("sapwood.model.servers.vllm.RETRIES", 0)

    def end_its_worker(_):
        server, worker = json.loads((tmp_path / "journal").read_text())["pids"]
        os.kill(worker, signal.SIGKILL)
        assert have_ended([server])

    with pytest.raises(RunError, match=r"^vllm has stopped: MemoryError: the worker.*--resume") as raised:
        train(recipe, out=tmp_path / "run", overrides=install("vllm"), on_step=end_its_worker)
    assert json.loads((tmp_path / "journal").read_text())["key"] not in str(raised.value)
    assert len(metrics_of(tmp_path / "run")) == 1


def test_a_server_that_cannot_start_is_named_with_its_first_error(recipe, install, tmp_path):
    with pytest.raises(InputError, match=r"has no sglang.*sampler\.python"):
        train(recipe, out=tmp_path / "run", overrides={"sampler.server": "sglang"})
    overrides = install("vllm", "print('ValueError: no room', flush=True)\nraise RuntimeError('see above')")
    with pytest.raises(InputError, match=r"vllm has stopped: ValueError: no room\. Its log is"):
        train(recipe, out=tmp_path / "run", overrides=overrides)
    assert not (tmp_path / "run").exists()


def test_a_server_and_its_workers_end_when_the_run_is_killed(tmp_path):
    run = f"""
import pathlib, time
from {ServerProcess.__module__} import ServerProcess
log = pathlib.Path({str(tmp_path / "log")!r})
command = ["sh", "-c", "sleep 600 & echo $$ $!; wait"]
server = ServerProcess("x", command, {{}}, log.with_name("weights"), log)
time.sleep(600)
"""
    (tmp_path / "log").touch()
    (tmp_path / "weights").mkdir()
    with subprocess.Popen([sys.executable, "-c", run]) as process:
        while not (pids := (tmp_path / "log").read_text().split()) and process.poll() is None:
            time.sleep(0.05)
        process.kill()
    assert len(pids) == 2 and have_ended(list(map(int, pids))) and not (tmp_path / "weights").exists()


def test_vllms_unguarded_routes_are_open_only_where_they_are_needed():
    needs = ServerNeeds(
        Path("m"), "bfloat16", 1, "key", None, 20, is_on_cpu=False, memory_share=None, sleeps=False
    )
    command = vllm_command(needs)
    assert (
        "--max-lora-rank 32" in " ".join(command.arguments)
        and "VLLM_SERVER_DEV_MODE" not in command.environment
    )
    for change in ({"sleeps": True}, {"lora_rank": 0}):
        assert "VLLM_SERVER_DEV_MODE" in vllm_command(dataclasses.replace(needs, **change)).environment


def test_a_server_ends_although_the_run_has_forked(tmp_path):
    server = ServerProcess("x", ["sleep", "600"], {}, tmp_path / "weights", tmp_path / "log")
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
    child.start()
    server.close()
    has_outlived_it = child.is_alive()
    child.kill()
    child.join()
    assert has_outlived_it


def test_a_server_finds_the_programs_beside_its_python_and_keeps_its_ranks_on_loopback(
    recipe, install, tmp_path
):
    for name in ("python", "its-own-ninja"):
        (tmp_path / name).write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
        (tmp_path / name).chmod(0o755)
    source = (
        "import os, shutil\n"
        "print('ValueError:', shutil.which('its-own-ninja'), os.environ['GLOO_SOCKET_IFNAME'])"
    )
    overrides = install("vllm", source) | {"sampler.python": str(tmp_path / "python")}
    with pytest.raises(InputError, match="its-own-ninja lo"):
        train(recipe, out=tmp_path / "run", overrides=overrides)


def test_a_server_asks_for_no_more_than_the_learner_leaves_of_a_shared_gpu(monkeypatch):
    total = 24 << 30
    parameters = 4e9
    free = total - 2 * parameters
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=total))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free, total))
    policy = SimpleNamespace(
        hardware=SimpleNamespace(dtype=torch.bfloat16),
        network=SimpleNamespace(model=SimpleNamespace(num_parameters=lambda: parameters)),
        trained={"adapters": torch.empty(33_000_000, device="meta")},
    )
    arguments = (policy, load_recipe("gpu-24gb", {"sampler.server": "vllm"}), torch.device("cuda"))
    assert 2 * parameters < launch._memory_share(*arguments) * total < free
    policy.trained["all"] = torch.empty(int(parameters), device="meta")
    with pytest.raises(InputError, match="does not fit on the GPU"):
        launch._memory_share(*arguments)


def test_a_context_as_long_as_the_models_is_taken_with_a_server(recipe):
    settings = load_recipe(recipe, {"sampler.server": "vllm", "harness.max_context_tokens": 2048})
    assert _context_limit(2048, 2047, settings) == 2047
