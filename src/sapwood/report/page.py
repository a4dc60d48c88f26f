"""The page: its data as JSON, and one script that draws it. Text from a log is never markup."""

import base64
import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from sapwood.core.errors import InputError, RunError
from sapwood.core.redaction import redact_values
from sapwood.core.text import printable
from sapwood.doctor.diagnosis import Diagnosis, examine, run_stats_of
from sapwood.logs.lines import opening
from sapwood.logs.opening import open_log
from sapwood.logs.records import Log, Rollout
from sapwood.report.gallery import Gallery, HeatMap, without_secrets
from sapwood.report.pictures import pictures
from sapwood.runs import atomic
from sapwood.runs.archive import Archive, Round, run_folder_in
from sapwood.runs.folder import RunFolder
from sapwood.stats.trends import Curve

MAX_RUNS = 8
MAX_POINTS = 500
_MARK = '<meta name="generator" content="sapwood">'
_SCRIPTS = ("dom.js", "findings.js", "charts.js", "heatmap.js", "episodes.js", "lineage.js", "main.js")

Points = list[tuple[int, float]]


@dataclass(frozen=True)
class Searched:
    name: str
    rounds: list[Round] | None  # of an evolution, or a run that was healed
    rollouts: int | None


@dataclass(frozen=True)
class Run(Searched):
    diagnosis: Diagnosis
    curves: dict[str, Points]
    channels: dict[str, Points]
    roles: dict[str, dict[str, Points]]
    heat_map: HeatMap
    groups: list[list[Rollout]]
    pictures: dict[str, str]  # data URLs, by digest


def view(
    *paths: str | Path,
    html: str | Path | None = None,
    also: Sequence[str | Path] = (),
    fields: Mapping[str, str] | None = None,
) -> Path:
    """Write a page for these runs or logs, and return its path. It replaces only an earlier such page.

    `also` are more files or folders of the first run.
    """
    if not 1 <= len(paths) <= MAX_RUNS:
        raise InputError(f"A page shows from 1 to {MAX_RUNS} runs, and not {len(paths)}.")
    places = [Path(path).expanduser() for path in paths]
    for place in places:
        RunFolder(run_folder_in(place)).remember_secrets()
    archives = [Archive.of(place) if RunFolder(place).recipe.is_file() else None for place in places]
    logs = [
        open_log(place, () if index else also, fields) if not archive or _has_begun(place) else None
        for index, (place, archive) in enumerate(zip(places, archives, strict=True))
    ]
    names = _names([place.resolve() for place in places])
    target = Path(html or f"{places[0].resolve().name}.html").expanduser().resolve()
    if target.exists() and _MARK not in opening(target, 1000):
        raise InputError(f"{target} exists, and is no page of Sapwood's. Choose another --html.")
    page = _render(list(map(_run, names, logs, archives)))
    try:
        atomic.write_text(target, page)
    except RunError as error:
        raise InputError(f"Cannot write {target}: {error.__cause__}. Choose another --html.") from None
    return target


def _names(paths: list[Path]) -> list[str]:
    """As few of their last parts as tell them apart."""
    for depth in range(1, max(len(path.parts) for path in paths) + 1):
        if len(set(names := ["/".join(path.parts[-depth:]) for path in paths])) == len(set(paths)):
            break
    return names


def _has_begun(place: Path) -> bool:
    """An evolution searches before it has a run."""
    return RunFolder(run_folder_in(place)).has_episodes


def _run(name: str, log: Log | None, archive: Archive | None) -> Searched:
    rounds, rollouts = (archive.rounds, archive.rollouts) if archive else (None, None)
    if not log:
        return Searched(name, rounds, rollouts)
    gallery = Gallery()
    chart = run_stats_of(log, gallery.add)
    diagnosis = examine(log, chart)
    cited = {example.place for finding in diagnosis.findings for example in finding.examples}
    for rollout in chart.tally.latest.rollouts():
        if rollout.place in cited:
            gallery.include(rollout)
    groups = [
        list(map(without_secrets, gallery.groups[key]))
        for key in sorted(gallery.groups, key=lambda key: key[0] or 0)
    ]
    return Run(
        name=name,
        rounds=rounds,
        rollouts=rollouts,
        diagnosis=diagnosis,
        curves={signal: _points(curve) for signal, curve in chart.curves.items()},
        channels={
            channel: _points(curve) for channel, curve in chart.channels.items() if channel != "success"
        },
        roles={
            role: {name: _points(one) for name, one in curves.items()} for role, curves in chart.roles.items()
        },
        heat_map=gallery.heat_map(),
        groups=groups,
        pictures=pictures(groups, RunFolder(log.path).images),
    )


def _points(curve: Curve) -> Points:
    width = math.ceil(len(curve) / MAX_POINTS)
    parts = (curve[start : start + width] for start in range(0, len(curve), width))
    return [(part.steps[-1], part.mean) for part in parts]


def _render(runs: list[Searched]) -> str:
    assets = files(__package__) / "assets"
    script, style = (
        "\n".join((assets / name).read_text("utf-8") for name in names) for names in (_SCRIPTS, ["style.css"])
    )
    values = _plain(redact_values([_as_data(run) for run in runs]))
    data = json.dumps(values, separators=(",", ":"), allow_nan=False)
    allowed = f"img-src data:; script-src {_allowance(script)}; style-src {_allowance(style)}"
    return Template((assets / "page.html").read_text("utf-8")).substitute(
        mark=_MARK,
        policy=f"default-src 'none'; {allowed}",
        style=style,
        data=data.replace("<", "\\u003c"),  # or a reply could end the element
        script=script,
    )


def _as_data(run: Searched) -> dict[str, Any]:
    """Changes as pairs, since one to nothing is a change too."""
    data = asdict(run)
    for one in data["rounds"] or ():
        one["strategy"], one["solved"] = one["strategy"] and one["strategy"].model_dump(), None
        for candidate in one["candidates"]:
            candidate["changes"] = list(candidate["changes"].items())
    return data


def _plain(value: Any) -> Any:
    """Shorter, and with nothing in it that a browser would hide or obey."""
    if isinstance(value, dict):
        return {printable(key): _plain(inner) for key, inner in value.items() if inner is not None}
    if isinstance(value, list | tuple):
        return [_plain(inner) for inner in value]
    if isinstance(value, float):
        return float(f"{value:.5g}") if math.isfinite(value) else None
    return printable(value) if isinstance(value, str) else value


def _allowance(code: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()}'"
