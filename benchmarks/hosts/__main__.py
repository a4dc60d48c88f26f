"""python -m benchmarks.hosts: a run on three hosts that share no files, while their links are cut.

It trains a toy model with Ray's workers, a sampler and two learners. It needs Linux, root and `ip`.
"""

import argparse
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.hosts.network import Machine, Network, end_programs, network_of
from benchmarks.random_models import save_random_model

DELAY_SECONDS = 0.01  # each way
CALL_SECONDS = 8  # the environment's time limit, which every cut outlasts
SHORT_CUT_SECONDS = 15
STEPS = 8
EPISODES = 16  # in a step
PORT = 6379
PATIENCE_SECONDS = 600


class Cluster:
    """Ray on every host. The first trains, and has no CPUs for workers."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.head, *self.others = network.machines
        private = network.private
        self._environment = os.environ | {
            "SAPWOOD_CACHE": str(private / "cache"),
            "TMPDIR": str(private),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
            "RAY_USAGE_STATS_ENABLED": "0",
            "OMP_NUM_THREADS": "1",
        }
        save_random_model(self.head.disk / "model", "toy", ["Say something about 0123456789."])
        for machine in network.machines:
            shutil.copy(Path(__file__).with_name("env.py"), machine.disk / "parity.py")
        for machine in self.others:
            shutil.copytree(self.head.disk / "model", machine.disk / "model")
        self._start_ray(self.head, "--head", f"--port={PORT}", "--include-dashboard=false", "--num-cpus=0")
        for machine in self.others:
            self.rejoin(machine)

    def rejoin(self, machine: Machine) -> None:
        """A node that Ray has given up has to be started again."""
        end_programs(machine)
        machine.is_cut_off = False
        self._start_ray(machine, f"--address={self.head.address}:{PORT}", "--num-cpus=3")

    def train(self, name: str, *flags: str, **changes: Any) -> "subprocess.Popen[str]":
        private = self.network.private
        recipe = {
            "steps": STEPS,
            "model": {"name": str(private / "model")},
            "env": {"name": f"{private}/parity.py:Parity", "journal": str(private / "busy"), **changes},
            "algorithm": {"tasks_per_step": EPISODES // 4, "group_size": 4},
            "harness": {"max_turns": 1, "max_turn_tokens": 8},
            "rollout": {"call_timeout": CALL_SECONDS},
            "eval": {"tasks": 0},
            "checkpoint": {"every": 1},
            "cluster": {"address": f"{self.head.address}:{PORT}", "timeout": 150, "worker_cpus": 1}
            | {"env_workers": 4, "episodes_per_worker": 2, "samplers": 1, "learners": 2},
        }
        (self.head.disk / "recipe.toml").write_text(_toml(recipe), encoding="utf-8")
        command = [
            sys.executable,
            "-m",
            "sapwood",
            "train",
            f"{private}/recipe.toml",
            "--out",
            f"{private}/{name}",
        ]
        with (self.head.disk / f"{name}.log").open("a", encoding="utf-8") as log:
            on_head = self.network.command_on(self.head, [*command, *flags])
            return subprocess.Popen(on_head, env=self._environment, stdout=log, stderr=log, text=True)

    def metrics(self, name: str) -> list[dict[str, Any]]:
        file = self.head.disk / name / "metrics.jsonl"
        lines = file.read_text(encoding="utf-8").splitlines() if file.exists() else []
        return [line for line in map(json.loads, lines) if "time/step" in line]

    def last_words(self, name: str) -> str:
        lines = (self.head.disk / f"{name}.log").read_text(encoding="utf-8").strip().splitlines()
        return lines[-1].replace(str(self.network.private), "")

    def hosts_by_learner(self) -> tuple[Machine, Machine]:
        """Return the host of the second learner, and the one that has none."""
        with_learner, without = sorted(self.others, key=lambda machine: not _runs(machine, "_Follower"))
        assert _runs(with_learner, "_Follower") and _runs(without, "EnvWorker")
        return with_learner, without

    def _start_ray(self, machine: Machine, *flags: str) -> None:
        command = [
            sys.executable,
            "-m",
            "ray.scripts.scripts",
            "start",
            f"--node-ip-address={machine.address}",
        ]
        command += ["--object-store-memory=200000000", *flags]
        subprocess.run(self.network.command_on(machine, command), env=self._environment, check=True, stdout=2)


def cut_workers(cluster: Cluster) -> dict[str, Any]:
    """Cut a workers' host off in mid-call: for a moment, and then until Ray has given it up."""
    run = cluster.train("workers")
    _wait_until(lambda: len(cluster.metrics("workers")) >= 1, run)
    _, victim = cluster.hosts_by_learner()
    _cut_when_busy(victim, run)
    time.sleep(SHORT_CUT_SECONDS)
    victim.is_cut_off = False

    _wait_until(lambda: len(cluster.metrics("workers")) >= 3, run)
    _cut_when_busy(victim, run)
    steps_before = len(cluster.metrics("workers"))
    _wait_until(lambda: len(cluster.metrics("workers")) > steps_before, run)
    cluster.rejoin(victim)
    return _outcome(cluster, "workers", run)


def cut_learner(cluster: Cluster) -> dict[str, Any]:
    run = cluster.train("learner")
    _wait_until(lambda: len(cluster.metrics("learner")) >= 2, run)
    victim, _ = cluster.hosts_by_learner()
    victim.is_cut_off = True
    cut_at = time.monotonic()
    run.wait(PATIENCE_SECONDS)
    stop = {"seconds_to_stop": time.monotonic() - cut_at, "message": cluster.last_words("learner")}
    cluster.rejoin(victim)
    return stop | _outcome(cluster, "learner", cluster.train("learner", "--resume"))


def refusals(cluster: Cluster) -> dict[str, str]:
    """Return what a run says, before it trains, of hosts that are not alike."""

    def refusal(name: str, **changes: Any) -> str:
        cluster.train(name, **changes).wait(PATIENCE_SECONDS)
        return "It trained." if cluster.metrics(name) else cluster.last_words(name)

    said = {"loopback_url": refusal("loopback", judge_url="http://localhost:8123/v1")}
    for machine in cluster.others:
        save_random_model(machine.disk / "model", "toy", ["a"], seed=1)
    said["other_model"] = refusal("other-model")
    for machine in cluster.others:
        with (machine.disk / "parity.py").open("a", encoding="utf-8") as code:
            code.write("Parity.verify = lambda self, task: 0\n")
    return said | {"other_code": refusal("other-code")}


def _outcome(cluster: Cluster, name: str, run: "subprocess.Popen[str]") -> dict[str, Any]:
    status = run.wait(PATIENCE_SECONDS)
    steps = cluster.metrics(name)
    return {
        "exit_status": status,
        "steps": [step["step"] for step in steps],
        "step_seconds": [round(step["time/step"], 1) for step in steps],
        "episodes": {
            key: sum(step[key] or 0 for step in steps) for key in steps[0] if key.startswith("episodes/")
        },
        "rewards": [step["reward/mean"] for step in steps],
    }


def _cut_when_busy(machine: Machine, run: "subprocess.Popen[str]") -> None:
    busy = machine.disk / "busy"
    busy.unlink(missing_ok=True)
    _wait_until(busy.exists, run)
    machine.is_cut_off = True


def _wait_until(condition: Callable[[], bool], run: "subprocess.Popen[str]") -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if run.poll() is not None or time.monotonic() > deadline:
            raise SystemExit("The run has ended or stalled. Pass --folder to keep its log.")
        time.sleep(0.02)


def _runs(machine: Machine, actor: str) -> bool:
    return any(f"ray::{actor}" in " ".join(process.cmdline()) for process in machine.processes())


def _toml(recipe: dict[str, Any]) -> str:
    tables = {name: table for name, table in recipe.items() if isinstance(table, dict)}
    lines = [
        f"{name}.{key} = {json.dumps(value)}"
        for name, table in tables.items()
        for key, value in table.items()
    ]
    return "\n".join([f"steps = {recipe['steps']}", *lines])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--folder", type=Path, help="an empty one for the hosts' disks; default: a temporary one"
    )
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as scratch,
        network_of(3, options.folder or Path(scratch), DELAY_SECONDS) as network,
    ):
        cluster = Cluster(network)
        results = {}
        for scenario in (cut_workers, cut_learner, refusals):
            results[scenario.__name__] = scenario(cluster)
            print(results[scenario.__name__], file=sys.stderr)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
