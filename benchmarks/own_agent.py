"""python -m benchmarks.own_agent [--agent FILE] SEED...: train an example agent through `sapwood serve`."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from sapwood.serve import serve

EXAMPLE = Path(__file__).parents[1] / "examples" / "own_agent"
AGENTS = ("agent.py", "agents_sdk.py", "anthropic_agent.py")
DEFAULT_SEEDS = (0, 1, 2)


def largest_gap(folder: Path) -> float:
    """The largest difference of a run between a log-prob of the sampler and that of the learner."""
    steps = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return max(step["logprob_gap/max"] or 0.0 for step in steps)


def held_out_success(script: str, seed: int) -> dict[str, float]:
    """Serve the example's recipe to its agent, and return the success that the agent prints."""
    agents: list[subprocess.Popen[str]] = []

    def start_agent(url: str) -> None:
        command = [sys.executable, EXAMPLE / script, url]
        agents.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))

    with tempfile.TemporaryDirectory() as out:
        summary = serve(
            EXAMPLE / "recipe.toml", overrides={"seed": seed, "serve.port": 0}, out=out, on_ready=start_agent
        )
        gap = largest_gap(Path(out))
    output, _ = agents[0].communicate()
    lines = map(str.split, output.splitlines())
    run = {"seed": seed, "seconds": round(summary.seconds), "largest_gap": gap}
    return run | {name: float(value) for name, value in lines}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agent", choices=AGENTS, default=AGENTS[0])
    parser.add_argument("seeds", type=int, nargs="*", default=DEFAULT_SEEDS)
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        print(json.dumps(held_out_success(arguments.agent, seed)), flush=True)
