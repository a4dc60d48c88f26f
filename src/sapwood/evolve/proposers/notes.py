"""Skill notes: what worked under a layer, for a frozen model to read without it."""

from collections.abc import Sequence

from sapwood.core.episode import Episode
from sapwood.core.message import Message
from sapwood.evolve.candidates.proposals import Evidence

MAX_SHOWN = 200  # characters of an observation
_DISTIL = "This is how a task was solved.\n\n{}\n\nIn two sentences, say how to solve tasks of this kind."


def notes_of(episodes: Sequence[Episode], evidence: Evidence) -> list[str]:
    """One for each task that was solved: its shortest solution, or what `evolve.model` makes of that."""
    openings = {episode.task.id: episode.actions[0].seen for episode in evidence.episodes if episode.actions}
    solved = sorted(
        (episode for episode in episodes if episode.solved and episode.actions), key=lambda e: -len(e.actions)
    )
    traces = [_trace(e, openings.get(name, "")) for name, e in {e.task.id: e for e in solved}.items()]
    if not evidence.recipe.evolve.model:
        return traces
    return [
        note.strip() for note in evidence.ask([[Message.of("user", _DISTIL.format(one))] for one in traces])
    ]


def _trace(episode: Episode, opening: str) -> str:
    """With the moves that a start layer made, and without the model's mistakes."""
    first, ending = episode.actions[0].observation, opening[-MAX_SHOWN:]
    asked = max((at for at, message in enumerate(first) if message.text.endswith(ending)), default=len(first))
    lines = [f"> {m.text}" if m.speaker == "assistant" else m.text[:MAX_SHOWN] for m in first[asked + 1 :]]
    for turn, result in zip(episode.turns, episode.results, strict=True):
        lines += [f"> {turn.reply}", result[:MAX_SHOWN]] * (turn.status == "ok" and turn.purpose == "action")
    return "\n".join(filter(None, ["A solved task:", ending, *lines]))
