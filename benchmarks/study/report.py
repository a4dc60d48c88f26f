"""A study's results as a table and a plot."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean, stdev

from scipy.stats import t

from benchmarks.study.design import Results, Run, Study


def finished(study: Study, results: Results) -> dict[str, list[Run]]:
    """The arms that have run in every seed; none, until the baseline has."""
    arms = {arm: [run for run in results.runs if run.arm == arm] for arm in study.arms}
    arms = {arm: runs for arm, runs in arms.items() if len(runs) == len(study.seeds)}
    return arms if study.baseline in (None, *arms) else {}


def table(study: Study, results: Results) -> str:
    arms = finished(study, results)
    start = _start(arms)
    floor = max([start, *results.floors.values()])
    worst = max if study.headline and study.headline.lower_is_better else min
    against = [run.after for run in arms[study.baseline]] if study.baseline else [floor] * len(study.seeds)
    measures = list(results.runs[0].measures)
    costs = {"Episodes": lambda run: run.episodes, "Tokens drawn": lambda run: run.tokens}
    costs = {name: cost for name, cost in costs.items() if any(map(cost, results.runs))}
    header = [
        "Arm",
        study.title,
        "Worst seed",
        f"Points over {study.baseline or 'the start'}",
        *measures,
        *costs,
    ]
    if study.grid:
        header.append("Tuned")
    lines = [header, ["---"] * len(header)]
    for arm, runs in arms.items():
        differences = [run.after - theirs for run, theirs in zip(runs, against, strict=True)]
        cells = [
            arm,
            f"{fmean(run.after for run in runs):.2f}",
            f"{worst(run.after for run in runs):.2f}",
            "" if arm == study.baseline else _in_points(differences),
            *(f"{fmean(run.measures[name] for run in runs):.2f}" for name in measures),
            *(f"{fmean(map(cost, runs)):,.0f}" for cost in costs.values()),
        ]
        if study.grid:
            cells.append(", ".join(f"{key}={value}" for key, value in runs[0].tuned.items()))
        lines.append(cells)
    rows = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)

    scores = f"The starting model scores {start:.2f}"
    if results.floors:
        scores += "; " + ", ".join(f"{name} {value:.2f}" for name, value in results.floors.items())
    text = f"{rows}\n\n{len(study.seeds)} seeds. {scores}.\n"
    unfinished = "; ".join(arm for arm in study.arms if arm not in arms)
    if unfinished:
        text += f"Not run in every seed: {unfinished}.\n"
    return text


def with_table(page: str, name: str, text: str) -> str:
    """The page, with what stands between the study's two marks replaced."""
    if f"<!-- {name} -->" not in page:
        raise SystemExit(f"Put <!-- {name} --> and <!-- /{name} --> on two lines of the page, and run again.")
    return re.sub(
        rf"(<!-- {name} -->\n).*?(<!-- /{name} -->)", lambda m: m[1] + text + m[2], page, flags=re.S
    )


def plot(study: Study, results: Results, path: Path) -> None:
    from matplotlib import pyplot, rcParams

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": study.name, "font.size": 9})
    arms = finished(study, results)
    count = 1 + len(study.curves)
    size = (2 + 3 * max(count, 2), max(2.8, 0.2 * len(arms)))
    figure, (row,) = pyplot.subplots(1, count, figsize=size, layout="constrained", squeeze=False)
    for place, runs in enumerate(arms.values()):
        colour = f"C{place}" if study.curves else "C0"
        row[0].plot([run.after for run in runs], [place] * len(runs), "o", color=colour, alpha=0.4)
        row[0].plot(fmean(run.after for run in runs), place, "|", color="black", markersize=12)
        for axes, key in zip(row[1:], study.curves.values(), strict=True):
            means = [_mean(values) for values in zip(*(run.curves[key] for run in runs), strict=True)]
            axes.plot(range(1, len(means) + 1), means, color=colour, linewidth=1.2)
    row[0].axvline(_start(arms), color="grey", linestyle=":")
    row[0].set_yticks(range(len(arms)), list(arms))
    row[0].set(title=f"{study.title}, by seed", xlim=(-0.02, 1.02), ylim=(len(arms) - 0.5, -0.5))
    for axes, title in zip(row[1:], study.curves, strict=True):
        axes.set(title=title, xlabel="step")
    figure.savefig(path, metadata={"Date": None, "Creator": None})
    pyplot.close(figure)


def _start(arms: Mapping[str, Sequence[Run]]) -> float:
    return fmean(run.before for runs in arms.values() for run in runs)


def _in_points(differences: Sequence[float]) -> str:
    """With Student's 95% interval over the seeds."""
    mean = 100 * fmean(differences)
    count = len(differences)
    margin = 100 * t.ppf(0.975, count - 1) * stdev(differences) / math.sqrt(count)
    return f"{mean:+.1f} ({mean - margin:+.1f} to {mean + margin:+.1f})"


def _mean(values: Sequence[float | None]) -> float:
    known = [value for value in values if value is not None]
    return fmean(known) if known else math.nan
