"""Absolute Zero: the model proposes its own puzzles and solves them, with no task data."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field

from pydantic import Field

from sapwood.algorithms import Needs, Options, piece
from sapwood.algorithms.baselines import normalise_within
from sapwood.chat.reasoning import without_reasoning
from sapwood.config.base import Count
from sapwood.config.settings import Recipe
from sapwood.core.env import Env
from sapwood.core.episode import Credited, Episode, Group
from sapwood.core.errors import InputError
from sapwood.core.players import role_of
from sapwood.core.task import Task
from sapwood.rollout.table import Table
from sapwood.tasks.programs import Programs
from sapwood.tasks.programs.puzzles import Puzzle, read_puzzle
from sapwood.tasks.programs.team import INDUCTION, KINDS

FIRST_PUZZLE = Puzzle("def f(x):\n    return x", ("[1, 2, 3]",))
MAX_PUZZLES = 16_384


class ProposeOptions(Options):
    shown: Count = Field(
        default=2,
        description="The number of earlier puzzles that a proposer sees. For induction it sees one, and "
        "writes the inputs.",
    )


def _require_its_game(recipe: Recipe, *, envs: Mapping[str, Env]) -> None:
    if len(envs) > 1 or not all(isinstance(env, Programs) for env in envs.values()):
        raise InputError(
            f"The plan {recipe.algorithm.plan} plays one game. "
            "Set env.name=programs, or algorithm.plan=groups.",
            "algorithm",
        )


@piece("plan", "propose", needs=Needs(whole_step=True), checks=[_require_its_game])
@dataclass
class PuzzleBuffer:
    """Each task shows a proposer some of the model's own earlier puzzles."""

    puzzles: list[Puzzle] = field(default_factory=lambda: [FIRST_PUZZLE])

    async def __call__(
        self, table: Table, *, tasks_per_step: int, group_size: int, options: ProposeOptions
    ) -> list[Group]:
        slots = []
        first = table.step * tasks_per_step
        for number in range(first, first + tasks_per_step):
            kind = KINDS[number % len(KINDS)]
            shown = table.rng.sample(self.puzzles, min(options.shown, len(self.puzzles)))
            task = Task(f"{kind}-{number}", {"kind": kind, "shown": [asdict(puzzle) for puzzle in shown]})
            slots.append(table.add_slot(task, table.datasets[0].env))
        groups = await table.play_each(slots, group_size)

        scored = [episode for group in groups for episode in group.episodes if episode.score]
        # Solvers get a turn only if the proposal was valid.
        valid = [episode for episode in scored if len({turn.role for turn in episode.turns}) > 1]
        # For induction a proposer writes inputs to an old program, which makes no new puzzle.
        proposed = [_proposal(episode) for episode in valid if episode.task.data["kind"] != INDUCTION]
        self.puzzles = list(dict.fromkeys([*self.puzzles, *proposed]))[-MAX_PUZZLES:]

        learnable = [episode for episode in valid if episode.score and 0 < episode.score.outcome < 1]
        table.metrics["proposals/valid"] = len(valid) / len(scored) if scored else None
        table.metrics["proposals/learnable"] = len(learnable) / len(scored) if scored else None
        table.metrics["proposals/kept"] = len(self.puzzles)
        return groups


def _proposal(episode: Episode) -> Puzzle:
    puzzle = read_puzzle(without_reasoning(episode.actions[0].reply))
    return Puzzle(puzzle.program, puzzle.inputs[:1])


@piece("credit", "batch", needs=Needs(own_samples=True))
def within_batch(groups: Sequence[Group], *, divide_by_std: bool, per_role: bool) -> Iterator[Credited]:
    """Compare each reward with all those of its role in the batch. One episode of a task is enough."""
    episodes = [episode for group in groups for episode in group.episodes]
    rewards = [reward for group in groups for reward in group.rewards]
    roles = [role_of(episode) if per_role else "" for episode in episodes]
    return map(Credited, episodes, normalise_within(roles, rewards, divide_by_std=divide_by_std))
