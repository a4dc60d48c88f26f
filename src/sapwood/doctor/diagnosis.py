"""`sapwood doctor`: from a log to its findings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sapwood.core.finding import Finding
from sapwood.doctor.advice import GAPS, advise, how_to_log
from sapwood.doctor.chains import chained
from sapwood.doctor.detectors import DETECTORS
from sapwood.doctor.remedies import TOKEN_CAPS
from sapwood.doctor.run_stats import MissingData, RunStats
from sapwood.doctor.tallies.episodes import Tally
from sapwood.logs.opening import open_log
from sapwood.logs.records import Framework, Log, RoleSignal, Rollout

MAX_TASKS_LISTED = 1000
MAX_NOTES = 20


@dataclass(frozen=True)
class NotChecked:
    id: str
    reason: str
    to_log: str  # the setting that would log what is missing


@dataclass(frozen=True)
class Diagnosis:
    """Every id is in one of `findings`, `passed` and `not_checked`."""

    path: str
    framework: Framework
    steps: int  # that were logged
    episodes: int
    success_channel: str | None  # the part of the reward that was read as success
    findings: tuple[Finding, ...]  # the likeliest cause first
    passed: tuple[str, ...]
    not_checked: tuple[NotChecked, ...]
    notes: tuple[str, ...]  # on what could not be read
    roles: Mapping[str, Mapping[RoleSignal, float]] = field(default_factory=dict)  # of a team, lately

    @property
    def ok(self) -> bool:
        return all(finding.severity != "critical" for finding in self.findings)


def diagnose(
    path: str | Path, *, also: Sequence[str | Path] = (), fields: Mapping[str, str] | None = None
) -> Diagnosis:
    """Read a run folder or another framework's log, and say what is wrong with the run.

    `also` are more files or folders of the same run, and `fields` name the columns of a log of conversations.
    Raises `InputError` for what cannot be read.
    """
    log = open_log(path, also, fields)
    return examine(log, run_stats_of(log))


def run_stats_of(log: Log, on_rollout: Callable[[Rollout], None] | None = None) -> RunStats:
    tally = Tally()
    for rollout in log.rollouts():
        tally.add(rollout)
        if on_rollout:
            on_rollout(rollout)
    return RunStats(log.readings, tally, log.success_channel)


def examine(log: Log, chart: RunStats) -> Diagnosis:
    findings = list[Finding]()
    passed = list[str]()
    not_checked = list[NotChecked]()
    present = {**_limits_seen(log.framework, chart), **log.recipe}
    for name, detect in DETECTORS.items():
        try:
            sign = detect(chart)
        except MissingData as unseen:
            not_checked.append(
                NotChecked(name, GAPS[unseen.lack].reason, how_to_log(unseen.lack, log.framework))
            )
            continue
        if sign is None:
            passed.append(name)
            continue
        fix, settings = advise(sign.remedy, log.framework, present)
        findings.append(
            Finding(
                name,
                sign.part,
                sign.severity,
                sign.evidence,
                fix,
                tuple(sign.tasks[:MAX_TASKS_LISTED]),
                onset_step=sign.onset if chart.is_training else None,
                numbers={key: float(f"{value:.4g}") for key, value in sign.numbers.items()},
                examples=sign.examples,
                settings=settings,
            )
        )
    steps = {step for name, curve in chart.curves.items() if name != "held_out" for step in curve.steps}
    slack = max(5, (max(steps, default=0) - min(steps, default=0)) // 4)
    notes = [note + f": {count:,}" * (count > 1) for note, count in log.notes.most_common(MAX_NOTES)]
    return Diagnosis(
        path=str(log.path),
        framework=log.framework,
        steps=len(steps) * chart.is_training,
        episodes=chart.tally.episodes,
        success_channel=chart.success_channel,
        findings=tuple(chained(findings, slack)),
        passed=tuple(passed),
        not_checked=tuple(not_checked),
        notes=tuple(notes),
        roles={
            role: {name: float(f"{curve.tail.mean:.4g}") for name, curve in curves.items()}
            for role, curves in chart.roles.items()
        },
    )


def _limits_seen(framework: Framework, chart: RunStats) -> dict[str, Any]:
    """Where replies are cut, the longest is the cap."""
    longest = chart.curves.get("longest")
    return {TOKEN_CAPS[framework]: round(max(longest.values))} if longest and framework in TOKEN_CAPS else {}
