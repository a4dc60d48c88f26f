"""Other evolvers of a harness. Each ranks on as many set-aside training tasks as our own search does."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from sapwood import Episode, InputError, Message, Task
from sapwood.config.settings import Recipe
from sapwood.evolve import Workshop
from sapwood.evolve.bench.workshop import HarnessKeys
from sapwood.evolve.candidates.drafter import RoundDrafter, RoundSpec
from sapwood.evolve.candidates.proposals import Evidence
from sapwood.evolve.candidates.proposer_model import open_proposer_model
from sapwood.evolve.proposers.hsi import random_edits
from sapwood.evolve.proposers.model import SHOWN_EPISODES, transcript
from sapwood.runs.archive import FORMAT, ROOT, Archive
from sapwood.runtime.lifecycle import open_run
from sapwood.runtime.models import open_agent

MINIBATCH = 8  # on GEPA's own 3, a model that solves a tenth of the tasks mostly ties with itself at 0


@dataclass(frozen=True)
class Contest:
    workshop: Workshop
    training: list[Task]
    ranking: list[Task]
    diagnose: Callable[[], Evidence]  # which costs `evolve.tasks` rollouts

    def scores(self, keys: HarnessKeys, tasks: Sequence[Task]) -> tuple[list[Episode], list[float]]:
        try:
            episodes = self.workshop.play(keys, tasks)
        except InputError:  # a text that no harness takes
            return [], [0.0] * len(tasks)
        return episodes, [episode.score.success if episode.score else 0.0 for episode in episodes]


Rival = Callable[[Contest], HarnessKeys]


def contest(rival: Rival, recipe: Recipe) -> tuple[HarnessKeys, int]:
    """The harness that it chooses, and the rollouts that it took."""
    rng = random.Random(recipe.seed)
    archive = Archive(FORMAT, 0)
    with (
        open_run(recipe) as run,
        open_agent(run, recipe.model) as agent,
        open_proposer_model(run) as model,
    ):
        workshop = Workshop(agent, archive, model, lambda: None)
        (dataset,) = run.datasets("train")
        tasks = rng.sample(workshop.tasks, len(workshop.tasks))
        count = recipe.evolve.ranking_tasks

        def diagnose() -> Evidence:
            draft = RoundDrafter(
                agent, archive, 0, model, RoundSpec(ROOT, [replace(dataset, tasks=tasks[count:])], 1)
            )
            archive.rounds[0].rollouts += draft.rollouts
            return draft.evidence()

        return rival(Contest(workshop, tasks[count:], tasks[:count], diagnose)), archive.rollouts


def best_of_random_edits(contest: Contest) -> HarnessKeys:
    """The edits of `hsi`, one to three at a time and always from the start."""
    evidence = contest.diagnose()
    tried = [dict[str, Any]()]
    for _ in range(contest.workshop.rollouts_left // len(contest.ranking) - 1):
        tried.append({key.removeprefix("harness."): value for key, value in random_edits(evidence).items()})
    return max(tried, key=lambda keys: fmean(contest.scores(keys, contest.ranking)[1]))


def gepa(contest: Contest) -> HarnessKeys:
    """The package itself. It rewrites text, so it has the instructions and a note before each task."""
    from gepa import optimize

    workshop = contest.workshop
    found = optimize(
        {"instructions": workshop.recipe.harness.instructions or workshop.instructions, "note": ""},
        contest.training,
        contest.ranking,
        _Adapter(contest),
        reflection_lm=lambda prompt: workshop.ask([[Message.of("user", str(prompt))]])[0],
        reflection_minibatch_size=MINIBATCH,
        # It looks at its budget only between iterations.
        max_metric_calls=workshop.rollouts_left - 2 * MINIBATCH - len(contest.ranking) + 1,
        logger=_Silence(),
        seed=workshop.recipe.seed,
    )
    assert isinstance(found.best_candidate, dict)
    return _keys_of(found.best_candidate)


def _keys_of(texts: Mapping[str, str]) -> HarnessKeys:
    return {"instructions": texts["instructions"], "notes": [texts["note"]] if texts["note"] else []}


@dataclass
class _Adapter:
    contest: Contest
    propose_new_texts: Any = None

    def evaluate(self, batch: list[Task], candidate: dict[str, str], capture_traces: bool = False) -> Any:
        from gepa import EvaluationBatch

        episodes, scores = self.contest.scores(_keys_of(candidate), batch)
        return EvaluationBatch(scores, scores, episodes if capture_traces else None)

    def make_reflective_dataset(
        self, candidate: dict[str, str], eval_batch: Any, components_to_update: list[str]
    ) -> dict[str, list[dict[str, str]]]:
        """As many failures as our own proposer is shown, and a success if there is one."""
        episodes: list[Episode] = eval_batch.trajectories
        shown = [episode for episode in episodes if not episode.solved][:SHOWN_EPISODES]
        shown += [episode for episode in episodes if episode.solved][:1]
        records = [
            {
                "Episode": transcript(episode),
                "Feedback": "Solved." if episode.solved else f"Failed: {episode.ending}.",
            }
            for episode in shown
        ]
        return dict.fromkeys(components_to_update, records)


class _Silence:
    def log(self, message: str) -> None:
        pass
