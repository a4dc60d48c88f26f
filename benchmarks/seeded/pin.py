"""python -m benchmarks.seeded.pin [CASE...]: store the results that tests/test_seeded_results.py expects."""

import argparse
import json
import logging

from benchmarks.seeded.cases import PINNED, PORTABLE
from benchmarks.seeded.results import run, summarise


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(PORTABLE))
    names = parser.parse_args().cases
    logging.getLogger("sapwood").setLevel(logging.ERROR)
    pinned = json.loads(PINNED.read_text()) | {name: summarise(run(PORTABLE[name])) for name in names}
    lines = [f"{json.dumps(name)}: {json.dumps(pinned[name])}" for name in PORTABLE if name in pinned]
    PINNED.write_text("{\n" + ",\n".join(lines) + "\n}\n")  # a line for each case keeps a diff short


if __name__ == "__main__":
    main()
