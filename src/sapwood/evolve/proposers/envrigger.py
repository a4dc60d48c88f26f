"""EnvRigger: layers that bring the tasks which the model always fails, or always solves, into the band."""

from collections.abc import Iterator

from sapwood.evolve.candidates.admission import objection, screening_of
from sapwood.evolve.candidates.proposals import Evidence, Proposal
from sapwood.evolve.experiments.outcomes import rate_among
from sapwood.evolve.proposers.layers import easier, harder
from sapwood.evolve.proposers.notes import notes_of
from sapwood.rollout.task_order import group_by_id

FEWEST = 0.25  # of the tasks, for a layer to be worth its test


def envrigger(evidence: Evidence) -> Iterator[Proposal]:
    settings = evidence.recipe.evolve
    groups = group_by_id(episode for episode in evidence.episodes if episode.score)
    rates = [(group.episodes[0].task, rate_among(group.episodes, evidence.episodes)) for group in groups]
    weak = [task for task, rate in rates if rate < settings.band[0]]
    solved = [task for task, rate in rates if rate > settings.band[1] and settings.trains_at_the_gate]
    tasks, rigs, word = (weak, easier, "weak") if len(weak) >= len(solved) else (solved, harder, "solved")
    if len(tasks) < FEWEST * len(rates):
        return
    for rig in rigs(evidence):
        reason = f"{len(tasks)} of {len(rates)} tasks are {word}. {rig.reason}"
        if settings.trains_at_the_gate:
            yield Proposal(reason, rig.shared(settings.share * len(tasks) / len(rates)), tasks=tasks)
            continue
        played = evidence.try_out(rig.layers, tasks)
        if not objection(screening_of(played), evidence.recipe, evidence.measure):
            notes = dict.fromkeys([*evidence.recipe.harness.notes, *notes_of(played, evidence)])
            yield Proposal(f"{reason} Keep what then worked.", settings={"harness.notes": list(notes)})
