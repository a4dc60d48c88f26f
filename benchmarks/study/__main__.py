"""python -m benchmarks.study NAME: run what is missing of a study, then write its table and its plot."""

import argparse
from pathlib import Path

from benchmarks.study.report import plot, table, with_table
from benchmarks.study.running import complete
from benchmarks.study.studies import STUDIES

RESULTS = Path(__file__).parents[1] / "results"
PAGE = Path(__file__).parents[2] / "docs" / "studies.md"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=STUDIES)
    parser.add_argument("--workers", type=int, default=1, help="runs at once, each on one thread")
    arguments = parser.parse_args()
    study, path = STUDIES[arguments.name], RESULTS / f"{arguments.name}.json"
    results = complete(study, path, arguments.workers)
    plot(study, results, path.with_suffix(".svg"))
    print(text := table(study, results))
    PAGE.write_text(with_table(PAGE.read_text(encoding="utf-8"), study.name, text), encoding="utf-8")


if __name__ == "__main__":
    main()
