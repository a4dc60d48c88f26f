"""python -m benchmarks.study NAME: run what is missing of a study, then write its table and its plot."""

import argparse
from pathlib import Path

from benchmarks.study.report import finished, plot, table, with_table
from benchmarks.study.running import complete
from benchmarks.study.studies import STUDIES

RESULTS = Path(__file__).parents[1] / "results"
PAGE = Path(__file__).parents[2] / "docs" / "results.md"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=STUDIES)
    parser.add_argument("--workers", type=int, default=1, help="runs at once, each on one thread")
    parser.add_argument("--arm", action="append", help="run only this arm; may be repeated")
    arguments = parser.parse_args()
    study = STUDIES[arguments.name]
    path = RESULTS / f"{arguments.name}.json"
    unknown = [arm for arm in arguments.arm or () if arm not in study.arms]
    if unknown:
        parser.error(f"{study.name} has no arm {unknown[0]!r}. Choose from: {'; '.join(study.arms)}")
    results = complete(study, path, arguments.workers, arguments.arm or study.arms)
    if not finished(study, results):
        raise SystemExit(f"The runs are saved. For a table, run the baseline too: {study.baseline}")
    plot(study, results, path.with_suffix(".svg"))
    text = table(study, results)
    print(text)
    PAGE.write_text(with_table(PAGE.read_text(encoding="utf-8"), study.name, text), encoding="utf-8")


if __name__ == "__main__":
    main()
