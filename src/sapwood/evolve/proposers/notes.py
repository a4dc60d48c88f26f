"""Skill notes: what worked under a layer, for a frozen model to read without it."""

from collections.abc import Sequence

from sapwood.core.episode import Episode
from sapwood.core.message import Message
from sapwood.evolve.candidates.proposals import Evidence

MAX_OBSERVATION_CHARACTERS = 200
_SUMMARY_PROMPT = (
    "This is how a task was solved.\n\n{}\n\nIn two sentences, say how to solve tasks of this kind."
)


def skill_notes(episodes: Sequence[Episode], evidence: Evidence) -> list[str]:
    """Write a note for each solved task: its shortest solution, or `evolve.model`'s summary of that."""
    openings = {episode.task.id: episode.actions[0].seen for episode in evidence.episodes if episode.actions}
    solved = [episode for episode in episodes if episode.solved and episode.actions]
    longest_first = sorted(solved, key=lambda episode: -len(episode.actions))
    shortest = {episode.task.id: episode for episode in longest_first}  # the last of each task stays
    solutions = [_write_solution(episode, openings.get(task_id, "")) for task_id, episode in shortest.items()]
    if not evidence.recipe.evolve.model:
        return solutions
    replies = evidence.ask([[Message.of("user", _SUMMARY_PROMPT.format(solution))] for solution in solutions])
    return [reply.strip() for reply in replies]


def _write_solution(episode: Episode, opening: str) -> str:
    """Write out an episode without the model's mistakes. `opening` is the task's text without layers."""
    task_text = opening[-MAX_OBSERVATION_CHARACTERS:]
    lines = ["A solved task:", task_text]

    # A start layer has made the first moves, which follow the task's text in the first observation.
    messages = episode.actions[0].observation
    task_indexes = [index for index, message in enumerate(messages) if message.text.endswith(task_text)]
    layer_messages = messages[task_indexes[-1] + 1 :] if task_indexes else ()
    for message in layer_messages:
        if message.speaker == "assistant":
            lines.append(f"> {message.text}")
        else:
            lines.append(message.text[:MAX_OBSERVATION_CHARACTERS])

    for turn, result in zip(episode.turns, episode.results, strict=True):
        if turn.status == "ok" and turn.purpose == "action":
            lines += [f"> {turn.reply}", result[:MAX_OBSERVATION_CHARACTERS]]
    return "\n".join(filter(None, lines))
