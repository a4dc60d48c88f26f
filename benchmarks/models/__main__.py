"""python -m benchmarks.models: whether each family runs on the token tree, and speaks its own format.

It needs no download, as it uses the real architectures at toy size, with random weights.
"""

import argparse
import json
from typing import Any

import transformers

from benchmarks.models import tree
from benchmarks.models.families import FAMILIES
from benchmarks.models.tool_calls import round_trips
from sapwood.model.sampler import LocalSampler


def measure(family: str) -> dict[str, Any]:
    policy = tree.policy_of(family)
    rows = tree.rollouts(LocalSampler(policy), group=2)
    return {
        "tree": policy.network.on_tree,
        "gradient_error": tree.gradient_error(policy, family, rows),
        "tool_calls": round_trips(family),
        "speedup": tree.step_seconds(tree.policy_of(family, layout="flat")) / tree.step_seconds(policy),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", action="append", choices=FAMILIES, help="default: all")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    families = {}
    for family in options.family or FAMILIES:
        families[family] = measure(family)
        if not options.json:
            print(family, *(f"{key}={value}" for key, value in families[family].items()))
    if options.json:
        print(json.dumps({"transformers": transformers.__version__, "families": families}, indent=2))


if __name__ == "__main__":
    main()
