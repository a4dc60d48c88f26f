"""EnvRigger: layers that bring the tasks which the model always fails, or always solves, into the band."""

from collections.abc import Iterator

from sapwood.evolve.candidates.proposals import Evidence, Proposal
from sapwood.evolve.candidates.screening import screening_of, why_screened_out
from sapwood.evolve.experiments.outcomes import normalized_outcome
from sapwood.evolve.proposers.layers import easier_layers, harder_layers
from sapwood.evolve.proposers.notes import skill_notes
from sapwood.rollout.task_order import group_by_id

MIN_TASK_SHARE = 0.25  # for a layer to be worth its test


def envrigger(evidence: Evidence) -> Iterator[Proposal]:
    """Make the weak tasks easier or the solved ones harder, whichever there are more of."""
    settings = evidence.recipe.evolve
    low, high = settings.band
    groups = group_by_id(episode for episode in evidence.episodes if episode.score)
    rates = [
        (group.episodes[0].task, normalized_outcome(group.episodes, evidence.episodes)) for group in groups
    ]
    weak = [task for task, rate in rates if rate < low]
    # Harder tasks are of use only to a model that trains on them.
    solved = [task for task, rate in rates if rate > high] if settings.trains_at_the_gate else []

    if len(weak) >= len(solved):
        tasks = weak
        diagnosis = f"{len(weak)} of {len(rates)} tasks are weak."
        options = easier_layers(evidence)
    else:
        tasks = solved
        diagnosis = f"{len(solved)} of {len(rates)} tasks are solved."
        options = harder_layers(evidence)
    if len(tasks) < MIN_TASK_SHARE * len(rates):
        return

    for option in options:
        reason = f"{diagnosis} {option.reason}"
        if settings.trains_at_the_gate:
            # A proposed layer cannot name tasks, so it gets a share of all groups in proportion to those that
            # need it.
            share = settings.share * len(tasks) / len(rates)
            yield Proposal(reason, option.with_share(share), tasks=tasks)
            continue
        # A frozen model learns nothing from layers, so what it solves under them becomes notes in its prompt.
        episodes = evidence.try_out(option.layers, tasks)
        if not why_screened_out(screening_of(episodes), settings.band, evidence.measure):
            notes = dict.fromkeys([*evidence.recipe.harness.notes, *skill_notes(episodes, evidence)])
            yield Proposal(f"{reason} Keep what then worked.", settings={"harness.notes": list(notes)})
