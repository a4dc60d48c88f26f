"""Runs on a real Ray. `in_own_network` starts this file where nothing else can reach it, or be reached."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

STORE_GB = 0.1
ROOT = Path(__file__).parents[2]


def in_own_network(scenario, recipe, folder, settings):
    """In its own space of process ids too, so that no node can outlive it."""
    isolated = "bwrap --dev-bind / / --unshare-net --unshare-pid --proc /proc --die-with-parent".split()
    command = [sys.executable, "-m", "tests.support.ray_run", scenario, recipe, folder, json.dumps(settings)]
    with tempfile.TemporaryDirectory() as scratch:  # whose path is short enough for Ray's sockets
        # At Ray's own low priority, its workers starve beside the other tests.
        variables = os.environ | {"RAY_TMPDIR": scratch, "RAY_worker_niceness": "0"}
        done = subprocess.run(
            [*isolated, *command], cwd=ROOT, env=variables, capture_output=True, text=True, timeout=300
        )
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


class OnOneNode(Exception):
    """Ray spreads workers only by chance, and the losses need some on each node."""


def with_losses(recipe, folder, settings):
    """Two nodes. A worker dies in step 2, a sampler in step 3, and the second node in step 4."""
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    from ray.cluster_utils import Cluster

    from sapwood.train import train

    node = {"num_cpus": 1, "object_store_memory": int(STORE_GB * 1e9)}
    quick = {
        "health_check_initial_delay_ms": 0,
        "health_check_period_ms": 500,
        "health_check_failure_threshold": 4,
    }
    cluster = Cluster(
        initialize_head=True, head_node_args=node | {"include_dashboard": False, "_system_config": quick}
    )
    second, journal, killed = cluster.add_node(**node), Path(settings["env.journal"]), []
    (raylet,) = (info.process.pid for info in second.all_processes["raylet"])

    def once_busy(step, seen):
        """Step 2 waits for a call on the head, as the second node may have just one worker.

        Step 3 takes any call, as the head's worker may not be back by then.
        """
        while not (
            calls := [
                line.split()
                for line in journal.read_text().splitlines()[seen:]
                if step == 3 or line.endswith(f" {raylet}") == (step == 4)
            ]
        ):
            time.sleep(0.01)
        samplers = [
            p.pid
            for p in psutil.process_iter(["cmdline"])
            if "SamplerWorker" in " ".join(p.info["cmdline"] or ())
        ]
        victims = {2: [int(calls[0][0])], 3: samplers[:1]}.get(step)
        for pid in victims or [raylet, *(child.pid for child in psutil.Process(raylet).children())]:
            os.kill(pid, signal.SIGKILL)
        killed.append(step)

    def on_step(report):
        if report.step == 1 and len({line.split()[1] for line in journal.read_text().splitlines()}) < 2:
            raise OnOneNode
        if report.step in (1, 2, 3):
            seen = len(journal.read_text().splitlines())
            threading.Thread(target=once_busy, args=(report.step + 1, seen), daemon=True).start()

    while True:
        try:
            train(
                recipe, out=folder, overrides=settings | {"cluster.address": cluster.address}, on_step=on_step
            )
            return killed
        except OnOneNode:
            shutil.rmtree(folder)
            journal.unlink()


def on_its_own(recipe, folder, settings):
    """The Ray that Sapwood starts."""
    from sapwood.train import train

    seen = {}

    def look(_):
        import ray

        seen["dashboard"] = ray._private.worker.global_worker.node.webui_url
        seen["statistics"] = ray._common.usage.usage_lib.usage_stats_enabled()
        started = psutil.Process().children(recursive=True)
        names = ("gcs_server", "raylet", "ray::")
        ours = [
            psutil.Process(),
            *(p for p in started if any(name in " ".join(p.cmdline()) for name in names)),
        ]
        listening = (c.laddr.ip for p in ours for c in p.net_connections() if c.status == "LISTEN")
        seen["addresses"] = sorted({ip.removeprefix("::ffff:") for ip in listening})

    train(recipe, out=folder, overrides=settings | {"cluster.object_store_gb": STORE_GB}, on_step=look)
    return seen


if __name__ == "__main__":
    scenario, recipe, folder, settings = sys.argv[1:]
    print(json.dumps(globals()[scenario](recipe, folder, json.loads(settings))), flush=True)
    os._exit(0)
