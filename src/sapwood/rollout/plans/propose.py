"""Absolute Zero's buffer: proposers are shown the model's own earlier puzzles, and no task data."""

from dataclasses import asdict, dataclass, field

from sapwood.chat.reasoning import without_reasoning
from sapwood.core.episode import Episode, Group
from sapwood.core.task import Task
from sapwood.rollout.table import Table
from sapwood.tasks.programs.puzzles import Puzzle, read_puzzle
from sapwood.tasks.programs.team import INDUCTION, KINDS

FIRST = Puzzle("def f(x):\n    return x", ("[1, 2, 3]",))
MAX_PUZZLES = 16_384


@dataclass
class Propose:
    puzzles: list[Puzzle] = field(default_factory=lambda: [FIRST])

    async def __call__(
        self, table: Table, *, tasks_per_step: int, group_size: int, shown: int
    ) -> list[Group]:
        env, slots = table.room.datasets[0].env, []
        for number in range(first := table.step * tasks_per_step, first + tasks_per_step):
            kind = KINDS[number % len(KINDS)]
            earlier = table.rng.sample(self.puzzles, min(shown, len(self.puzzles)))
            slots.append(
                table.seat(Task(f"{kind}-{number}", {"kind": kind, "shown": [*map(asdict, earlier)]}), env)
            )
        groups = await table.play_each(slots, group_size)

        scored = [episode for group in groups for episode in group.episodes if episode.score]
        valid = [episode for episode in scored if len({turn.role for turn in episode.turns}) > 1]
        new = (_proposal(episode) for episode in valid if episode.task.data["kind"] != INDUCTION)
        self.puzzles = list(dict.fromkeys([*self.puzzles, *new]))[-MAX_PUZZLES:]
        learnable = sum(0 < episode.score.outcome < 1 for episode in valid if episode.score)
        table.figures["proposals/valid"] = len(valid) / len(scored) if scored else None
        table.figures["proposals/learnable"] = learnable / len(scored) if scored else None
        table.figures["proposals/kept"] = len(self.puzzles)
        return groups


def _proposal(episode: Episode) -> Puzzle:
    puzzle = read_puzzle(without_reasoning(episode.actions[0].reply))
    return Puzzle(puzzle.program, puzzle.inputs[:1])
