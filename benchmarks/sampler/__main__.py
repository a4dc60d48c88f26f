"""python -m benchmarks.sampler [--json] [--only NAME]... [--model NAME]"""

import argparse
import json
from importlib.util import find_spec
from typing import Any

import torch

from benchmarks.sampler.decoding import against_llama_cpp
from benchmarks.sampler.planning import planning
from benchmarks.sampler.turns import turn_cost
from sapwood.config.loader import load_recipe

PARTS = ("decoding", "planning", "turns")
HEADLINES = ("vs_llama_cpp", "planning_ms", "turn_cost_growth")


def main() -> None:
    parser = argparse.ArgumentParser(description="Time Sapwood's sampler on the CPU.")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--only", action="append", choices=PARTS, help="default: all")
    parser.add_argument("--model", help="one like Llama, for decoding; default: quickstart's")
    options = parser.parse_args()
    chosen = options.only or PARTS
    if "decoding" in chosen and not (find_spec("llama_cpp") and find_spec("gguf")):
        parser.error("decoding needs: pip install --no-binary llama-cpp-python llama-cpp-python gguf")

    results: dict[str, Any] = {"processor": torch.cpu.get_capabilities().get("cpu_name")}
    if "decoding" in chosen:
        results |= against_llama_cpp(options.model or load_recipe("quickstart").model.name)
    if "planning" in chosen:
        results |= planning()
    if "turns" in chosen:
        results |= turn_cost()
    lines = [f"{key} {results[key]:.2f}" for key in HEADLINES if key in results]
    print(json.dumps(results, indent=2) if options.json else "\n".join(lines))


if __name__ == "__main__":
    main()
