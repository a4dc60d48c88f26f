"""python -m benchmarks.own_agent SEED...: train examples/own_agent/agent.py through `sapwood serve`."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from sapwood.serve import serve

EXAMPLE = Path(__file__).parents[1] / "examples" / "own_agent"


def held_out_success(seed: int) -> dict[str, float]:
    agents: list[subprocess.Popen[str]] = []

    def start_agent(url: str) -> None:
        agents.append(
            subprocess.Popen([sys.executable, EXAMPLE / "agent.py", url], stdout=subprocess.PIPE, text=True)
        )

    with tempfile.TemporaryDirectory() as out:
        summary = serve(
            EXAMPLE / "recipe.toml", overrides={"seed": seed, "serve.port": 0}, out=out, on_ready=start_agent
        )
    lines = map(str.split, agents[0].communicate()[0].splitlines())
    return {"seed": seed, "seconds": round(summary.seconds)} | {name: float(value) for name, value in lines}


if __name__ == "__main__":
    for seed in sys.argv[1:] or "012":
        print(json.dumps(held_out_success(int(seed))), flush=True)
