"""From the saved runs to the verdict, the tables and the curves."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

ARMS = {"sapwood": "Sapwood", "trl": "TRL"}
SEEDS = (0, 1, 2)
TARGET = 0.8  # of TRL's mean gain

Results = Mapping[str, Any]


@dataclass(frozen=True)
class Verdict:
    """Whether Sapwood gains in every seed, and on average at least `TARGET` of what TRL does."""

    gains: dict[str, list[float]]  # in held-out total reward, by arm and seed
    same_prompts: bool  # to the token, at every step of every seed

    @property
    def share(self) -> float | None:
        """Sapwood's mean gain over TRL's. There is none if TRL gained nothing."""
        theirs = fmean(self.gains["trl"])
        return fmean(self.gains["sapwood"]) / theirs if theirs > 0 else None

    @property
    def is_met(self) -> bool:
        rises = min(self.gains["sapwood"]) > 0
        return self.same_prompts and rises and (self.share is None or self.share >= TARGET)


def is_complete(results: Results) -> bool:
    return "before" in results and all(str(seed) in results["runs"][arm] for arm in ARMS for seed in SEEDS)


def verdict(results: Results) -> Verdict:
    before = _total(results["before"])
    gains = {arm: [_total(run["after"]) - before for run in _runs(results, arm)] for arm in ARMS}
    pairs = zip(_runs(results, "sapwood"), _runs(results, "trl"), strict=True)
    return Verdict(gains, all(ours["prompts"] == theirs["prompts"] for ours, theirs in pairs))


def as_text(results: Results) -> str:
    result = verdict(results)
    ours = fmean(result.gains["sapwood"])
    theirs = fmean(result.gains["trl"])
    share = "" if result.share is None else f", which is {result.share:.0%}"
    return "\n\n".join(
        [
            rewards_table(results),
            times_table(results),
            f"Sapwood's mean gain is {ours:.3f} and TRL's {theirs:.3f}{share}. "
            f"The prompts were {'the same' if result.same_prompts else 'NOT the same'}. "
            f"The target is {'met' if result.is_met else 'missed'}.",
        ]
    )


def rewards_table(results: Results) -> str:
    before = results["before"]
    gains = verdict(results).gains

    def cells(scores: Results) -> list[str]:
        return [f"{value:.2f}" for value in (*scores["rewards"].values(), _total(scores))]

    rows = [["Before", *cells(before), ""]]
    for arm, label in ARMS.items():
        for seed, run, gain in zip(SEEDS, _runs(results, arm), gains[arm], strict=True):
            rows.append([f"{label}, seed {seed}", *cells(run["after"]), f"{gain:+.2f}"])
    return _table(["Held out", *(f"`{name}`" for name in before["rewards"]), "Total", "Gain"], rows)


def times_table(results: Results) -> str:
    rows = []
    for arm, label in ARMS.items():
        runs = _runs(results, arm)
        steps = _listed(sum(run["step_seconds"]) for run in runs)
        wall = _listed(run["wall_seconds"] for run in runs)
        cpu = _listed(run["cpu_seconds"] for run in runs)
        rows.append([label, steps, wall, cpu])
    return _table(["Seconds, by seed", "The steps", "The whole process", "Its CPU time"], rows)


def timing(results: Results) -> str:
    """Compare the times of a step. The first warms the memory, and is left out."""
    seconds = results["timing"]["step_seconds"]
    ours = fmean(seconds["sapwood"][1:])
    theirs = fmean(seconds["trl"][1:])
    ratio = theirs / ours
    return f"A step takes {ours:.1f} s in Sapwood and {theirs:.1f} s in TRL, or {ratio:.1f} times as long."


def agreement(results: Results) -> str:
    steps = results["replay"]["steps"]
    distance = results["replay"]["relative_distance"]
    return f"After {steps} steps on the same rollouts, the weights differ by {distance:.2%} of their change."


def plot(results: Results, path: Path) -> None:
    from matplotlib import pyplot, rcParams

    rcParams["svg.fonttype"] = "none"
    names = list(results["before"]["rewards"])
    panels = {"total": names} | {name: [name] for name in names}
    figure, axes = pyplot.subplots(1, len(panels), figsize=(11, 3), sharey=True, layout="constrained")
    for axis, (title, summed) in zip(axes, panels.items(), strict=True):
        for colour, (arm, label) in zip(("C0", "C1"), ARMS.items(), strict=True):
            for index, run in enumerate(_runs(results, arm)):
                curve = [sum(step) for step in zip(*(run["rewards"][name] for name in summed), strict=True)]
                steps = range(1, len(curve) + 1)
                axis.plot(steps, curve, color=colour, linewidth=1, label=None if index else label)
        axis.set(title=title, xlabel="step")
    axes[0].set(ylabel="mean reward of the step's rollouts")
    axes[0].legend(fontsize="small")
    figure.savefig(path, metadata={"Date": None})


def _runs(results: Results, arm: str) -> list[Results]:
    return [results["runs"][arm][str(seed)] for seed in SEEDS]


def _total(scores: Results) -> float:
    return sum(scores["rewards"].values())


def _listed(seconds: Iterable[float]) -> str:
    return ", ".join(f"{value:.0f}" for value in seconds)


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))
