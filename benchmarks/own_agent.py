"""python -m benchmarks.own_agent SEED...: train examples/own_agent/agent.py through `sapwood serve`."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from sapwood.serve import serve

EXAMPLE = Path(__file__).parents[1] / "examples" / "own_agent"
DEFAULT_SEEDS = (0, 1, 2)


def held_out_success(seed: int) -> dict[str, float]:
    """Serve the example's recipe to its agent, and return the success that the agent prints."""
    agents: list[subprocess.Popen[str]] = []

    def start_agent(url: str) -> None:
        command = [sys.executable, EXAMPLE / "agent.py", url]
        agents.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))

    with tempfile.TemporaryDirectory() as out:
        summary = serve(
            EXAMPLE / "recipe.toml", overrides={"seed": seed, "serve.port": 0}, out=out, on_ready=start_agent
        )
    output, _ = agents[0].communicate()
    lines = map(str.split, output.splitlines())
    return {"seed": seed, "seconds": round(summary.seconds)} | {name: float(value) for name, value in lines}


if __name__ == "__main__":
    for seed in map(int, sys.argv[1:] or DEFAULT_SEEDS):
        print(json.dumps(held_out_success(seed)), flush=True)
