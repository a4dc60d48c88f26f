"""The doctor's fixes, and the methods and layers that suit its findings. It needs no language model."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from sapwood.config.algorithms import AlgorithmSettings
from sapwood.config.stages import stages_of
from sapwood.core.finding import Finding
from sapwood.evolve.candidates.proposals import Evidence, Proposal
from sapwood.evolve.experiments.start_point import MAX_GATE_STEPS
from sapwood.evolve.proposers.layers import LayerProposal, easier_layers, format_layers, harder_layers

# Imitation bears larger updates than learning from rewards does, and more of them.
IMITATION_LR_FACTOR = 3
IMITATION_MINIBATCHES = 4


def rules(evidence: Evidence) -> Iterator[Proposal]:
    """Propose settings first, then other methods, and then layers."""
    settings = evidence.recipe.evolve
    fixable = list(filter(has_fix, evidence.findings))
    causes = [finding for finding in fixable if not finding.caused_by]
    # Effects get their turn once the fixes of the causes have failed, or if no cause has a fix.
    findings = causes if causes and not evidence.tried else fixable

    for finding in findings:
        changes = _allowed_settings(finding)
        if changes:
            yield Proposal(f"{finding.id}: {finding.evidence}", settings=changes)
    if not settings.trains_at_the_gate:
        return

    for finding in findings:
        method = METHODS[finding.id](evidence) if finding.id in METHODS else None
        if method:
            yield Proposal(f"{finding.id}: {method.reason}", settings=method.settings)

    for finding in findings:
        if finding.id in LAYERS:
            for option in LAYERS[finding.id](evidence):
                yield Proposal(f"{finding.id}: {option.reason}", option.with_share(settings.share))


def has_fix(finding: Finding) -> bool:
    """Return whether the rules have anything to propose for a finding."""
    return bool(_allowed_settings(finding)) or finding.id in METHODS or finding.id in LAYERS


def _allowed_settings(finding: Finding) -> dict[str, object]:
    # The weights of an environment's rewards are part of its verifier, which a search never changes.
    return {key: value for key, value in finding.settings.items() if not key.startswith("env.")}


def _without_shaping(evidence: Evidence) -> Proposal | None:
    if not any(episode.score and episode.score.shaping for episode in evidence.episodes):
        return None
    # A new `algorithm.name` would reset a plan that the user chose.
    has_own_plan = evidence.recipe.algorithm.plan != AlgorithmSettings().plan
    key = "algorithm.credit" if has_own_plan else "algorithm.name"
    return Proposal("Learn from success alone.", settings={key: "signbalance"})


def _imitate_first(evidence: Evidence) -> Proposal | None:
    """Add a stage of SFT on the reference solutions, for half of the steps that the gate sees."""
    recipe = evidence.recipe
    gate_steps = min(recipe.evolve.steps or MAX_GATE_STEPS, recipe.steps - evidence.step)
    steps = gate_steps // 2
    has_solutions = evidence.moves and evidence.may_replay
    if not has_solutions or not steps or not recipe.learner.lr or len(stages_of(recipe)) > 1:
        return None

    stages: list[dict[str, Any]] = []
    if evidence.step:  # the steps that are done stay as they were
        stages.append({"steps": evidence.step})
    algorithm = {"name": "sft", "minibatches": IMITATION_MINIBATCHES}
    # Three digits, so that the recipe shows no rounding error.
    lr = float(f"{IMITATION_LR_FACTOR * recipe.learner.lr:.3g}")
    stages.append({"steps": steps, "algorithm": algorithm, "learner": {"lr": lr}})
    return Proposal("Imitate the reference solutions first.", settings={"stages": stages})


METHODS: Mapping[str, Callable[[Evidence], Proposal | None]] = {
    "all_fail_groups": _imitate_first,
    "dense_reward_collapse": _without_shaping,
    "gradient_blowup": _without_shaping,
}
LAYERS: Mapping[str, Callable[[Evidence], Iterator[LayerProposal]]] = {
    "all_fail_groups": easier_layers,
    "all_pass_groups": harder_layers,
    "invalid_actions": format_layers,
}
