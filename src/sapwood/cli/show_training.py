"""The end of a training run: an episode from before and from after, and the held-out figures."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from rich.console import Console
from rich.table import Table
from rich.text import Text

from sapwood.cli.text import NO_SUCCESS, clock, say, with_interval
from sapwood.core.episode import AGENT, Episode
from sapwood.core.text import printable, shorten
from sapwood.runs.folder import RunFolder
from sapwood.train import Evaluation, Memory, Summary

MAX_SHOWN_CHARACTERS = 400
MAX_SHOWN_TURNS = 12


def show_dry_run(settings: Mapping[str, Any], memory: Memory | None) -> None:
    """As a recipe, with the estimate for a comment."""
    print(yaml.safe_dump(settings, sort_keys=False), end="")
    print(f"# {memory or 'No estimate of memory: that takes the config.json of a dense model like Llama.'}")


def show_summary(summary: Summary) -> None:
    folder = RunFolder(Path(summary.out))
    pairs = list(zip(folder.episodes("before") or (), folder.episodes("after") or (), strict=False))
    improved = [pair for pair in pairs if _has_improved(*pair)]
    for name, episode in zip(("Before", "After"), next(iter(improved or pairs), ()), strict=False):
        measure = "reward" if episode.success is None else "success"
        verdict = "unscored" if episode.outcome is None else f"{measure} {episode.outcome:g}"
        task = episode.task.name_in(episode.env)
        say(f"\n{name} training, on task {task}: {verdict} ({episode.ending.replace('_', ' ')})", "bold")
        Console().print(_conversation(episode))
    if improved:
        say(f"\nThat is one of {len(improved)} in {len(pairs)} episodes that went better.", "dim")
    show_change("held-out", summary.before, summary.after)
    show_change("out-of-domain", summary.ood_before, summary.ood_after)
    steps = "1 step" if summary.steps == 1 else f"{summary.steps} steps"
    say(f"\n{steps} in {clock(summary.seconds)}. The model is in {summary.model}")


def show_change(kind: str, before: Evaluation | None, after: Evaluation | None) -> None:
    if not (before and after and after.tasks):
        return
    tasks = f"on {after.tasks} {kind} tasks (95% interval)"
    has_success = before.success is not None and after.success is not None
    if has_success or not after.rewards:
        source = f", by {after.success_from}," if after.success_from else ""
        say(f"\nSuccess{source} {tasks}", "bold")
        say(f"  before  {with_interval(before)}\n  after   {with_interval(after)}")
    is_all_success = has_success and all(one.reward == one.success for one in (before, after))
    if after.rewards and not is_all_success:
        say(f"\nTotal reward {tasks}", "bold")
        for name, evaluation in (("before", before), ("after", after)):
            say(f"  {name:<8}{with_interval(replace(evaluation, success=None, envs={}))}")
    if len(after.rewards) > 1 or (after.rewards and not is_all_success):
        _show_means("Each function", before.rewards, after.rewards)
    if after.extras:
        _show_means("Also logged", before.extras, after.extras)
    if after.rewards and not has_success:
        say(f"\n{NO_SUCCESS}", "dim")


def _show_means(title: str, before: Mapping[str, float], after: Mapping[str, float]) -> None:
    names = list({**before, **after})
    width = max(len(name) for name in [*names, title]) + 2
    say(f"\n{title:<{width}}  before   after", "bold")
    for name in names:
        means = (before.get(name), after.get(name))
        columns = "".join(f"{'none':>8}" if mean is None else f"{mean:8.2f}" for mean in means)
        say(f"{'  ' + name:<{width}}{columns}")


def _has_improved(before: Episode, after: Episode) -> bool:
    if after.success is not None:
        return after.solved and not before.solved
    return before.reward is not None and after.reward is not None and after.reward > before.reward


def _conversation(episode: Episode) -> Table:
    table = Table.grid(padding=(0, 2), pad_edge=True)
    for turn in episode.actions[:MAX_SHOWN_TURNS]:
        table.add_row(Text("env", "dim"), _excerpt(turn.seen, "dim"))
        table.add_row(
            Text("model" if turn.role == AGENT else turn.player, "cyan"), _excerpt(turn.reply, "cyan")
        )
    if len(episode.actions) > MAX_SHOWN_TURNS:
        table.add_row("", f"and {len(episode.actions) - MAX_SHOWN_TURNS} more turns")
    return table


def _excerpt(text: str, style: str) -> Text:
    return Text(printable(shorten(text, MAX_SHOWN_CHARACTERS)), style)
