"""`sapwood eval`: one model, or two side by side, in the recipe's harness."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sapwood.config.loader import load_recipe, with_harness
from sapwood.config.models import ModelSettings
from sapwood.config.settings import Recipe
from sapwood.core.episode import Episode
from sapwood.core.errors import InputError
from sapwood.eval.evaluator import Evaluator
from sapwood.eval.scores import compare, summarise
from sapwood.rollout.outcomes import NothingScored
from sapwood.runs.demonstrations import demonstration_lines
from sapwood.runs.evaluations import EvalReport, HarnessEvaluation, ModelEvaluation
from sapwood.runs.folder import HARNESS, RunFolder
from sapwood.runtime.agent import Agent
from sapwood.runtime.checks import check_endpoint, require_split
from sapwood.runtime.context import RunContext
from sapwood.runtime.lifecycle import agent_for, open_run, prepare_helpers
from sapwood.runtime.models import open_agent, with_tiny_of

log = logging.getLogger(__name__)


def evaluate(
    recipe: str | Path, *, overrides: Mapping[str, Any] | None = None, out: str | Path | None = None
) -> EvalReport:
    """Evaluate the recipe's model, and compare it with `eval.against` if that is set.

    Raises `InputError` for what cannot be run, and `RunError` if nothing can be scored.
    """
    return evaluate_in(RunFolder.named(out, f"{Path(recipe).stem}-eval"), load_recipe(recipe, overrides))


def evaluate_in(folder: RunFolder, settings: Recipe) -> EvalReport:
    if not settings.eval.tasks:
        raise InputError("eval.tasks is 0, which leaves nothing to evaluate. Raise it.")
    if not folder.is_free:
        raise InputError(f"{folder.path} is not empty. Choose another --out.")
    for model in filter(None, (settings.model, settings.eval.against)):
        check_endpoint(settings.harness, model)
    variants = {name: with_harness(settings, keys) for name, keys in settings.eval.harnesses.items()}
    for variant in variants.values():
        with open_run(variant):  # which checks it
            check_endpoint(variant.harness, variant.model)
    with folder.locked(), open_run(settings) as run:
        require_split(run.envs, settings.eval.split, ", or set eval.split=all")
        prepare_helpers(run)
        against, their_episodes = None, list[Episode]()
        with open_agent(run, settings.model) as agent:
            if settings.eval.against:  # while ours is open, so that a fault in either shows at once
                with open_agent(run, settings.eval.against) as rival:
                    against, their_episodes = _measure("against", settings.eval.against, rival, folder)
            ours, episodes = _measure("model", settings.model, agent, folder)
        others = {name: _in_harness(name, one, run, episodes, folder) for name, one in variants.items()}
        outcomes = [one.outcome for one in (ours, *others.values()) if one.outcome is not None]
        report = EvalReport(
            **vars(ours),
            split=settings.eval.split,
            against=against,
            comparison=compare(episodes, their_episodes),
            harnesses=others,
            spread=max(outcomes) - min(outcomes) if others else None,
            demonstrations=_save_successes(episodes, agent, folder) if settings.eval.demonstrations else None,
            out=str(folder.path),
        )
        folder.finish_evaluation(report)
        return report


def _measure(
    name: str, model: ModelSettings, agent: Agent, folder: RunFolder
) -> tuple[ModelEvaluation, list[Episode]]:
    folder.write_recipe(agent.run.recipe)
    evaluator = Evaluator(agent, folder)
    episodes = evaluator.episodes(name, agent.run.eval_datasets())
    figures = vars(summarise(episodes))
    ood = evaluator.out_of_domain(name)
    formats = {label: harness.prompt.tool_format for label, harness in agent.harnesses.items()}
    evaluation = ModelEvaluation(
        **figures, model=model.name, harness=agent.harness_digest, tool_formats=formats, ood=ood
    )
    return evaluation, episodes


def _in_harness(
    name: str, recipe: Recipe, home: RunContext, theirs: list[Episode], folder: RunFolder
) -> HarnessEvaluation:
    with agent_for(with_tiny_of(home, recipe)) as agent:
        try:
            episodes = Evaluator(agent, folder).episodes(f"{HARNESS}{name}", agent.run.eval_datasets())
        except NothingScored:
            log.warning("No episode in the harness %s could be scored.", name)
            episodes = folder.episodes(f"{HARNESS}{name}-unfinished") or []
    comparison = compare(episodes, theirs)
    return HarnessEvaluation(
        **vars(summarise(episodes)),
        harness=agent.harness_digest,
        gain=comparison.outcome if comparison else None,
    )


def _save_successes(episodes: list[Episode], agent: Agent, folder: RunFolder) -> int:
    if any(episode.task.split != "train" for episode in episodes):
        log.warning("These demonstrations solve held-out tasks. To train on some, set eval.split=train.")
    lines = demonstration_lines(episodes, {env: h.prompt.call_format for env, h in agent.harnesses.items()})
    folder.write_demonstrations(lines)
    return len(lines)
