"""`sapwood eval`: one model, or two side by side, in the recipe's harness."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sapwood.config.loader import RecipeSource, load_recipe, recipe_name, with_harness
from sapwood.config.models import ModelSettings
from sapwood.config.settings import Recipe
from sapwood.core.episode import Episode
from sapwood.core.errors import InputError
from sapwood.eval.evaluator import Evaluator
from sapwood.eval.scores import compare, summarise
from sapwood.rollout.outcomes import NothingScored
from sapwood.rollout.tool_formats import log_tool_formats
from sapwood.runs.demonstrations import demonstration_lines
from sapwood.runs.evaluations import EvalReport, HarnessEvaluation, ModelEvaluation
from sapwood.runs.folder import HARNESS, RunFolder
from sapwood.runtime.agent import Agent
from sapwood.runtime.checks import check_endpoint, require_split
from sapwood.runtime.commits import Commits, commit_of
from sapwood.runtime.lifecycle import agent_for, open_run, prepare_helpers
from sapwood.runtime.models import open_agent, with_tiny_of

log = logging.getLogger(__name__)


def evaluate(
    recipe: RecipeSource, *, overrides: Mapping[str, Any] | None = None, out: str | Path | None = None
) -> EvalReport:
    """Evaluate the recipe's model, and compare it with `eval.against` if that is set.

    Raises `InputError` for what cannot be run, and `RunError` if nothing can be scored.
    """
    folder = RunFolder.named(out, f"{recipe_name(recipe)}-eval")
    return evaluate_in(folder, load_recipe(recipe, overrides))


def evaluate_in(folder: RunFolder, settings: Recipe) -> EvalReport:
    """Evaluate a loaded recipe, and write the report and the episodes into an empty folder."""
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

        against = None
        their_episodes: list[Episode] = []
        with open_agent(run, settings.model) as agent:
            if settings.eval.against:  # while ours is open, so that a fault in either shows at once
                with open_agent(run, settings.eval.against) as other_agent:
                    against, their_episodes = _evaluate_model(
                        "against", settings.eval.against, other_agent, folder
                    )
            ours, episodes = _evaluate_model("model", settings.model, agent, folder)
        harnesses = {
            name: _evaluate_harness(name, with_tiny_of(run, variant), run.commits, episodes, folder)
            for name, variant in variants.items()
        }

        evaluations = [ours, *harnesses.values()]
        outcomes = [evaluation.outcome for evaluation in evaluations if evaluation.outcome is not None]
        report = EvalReport(
            **vars(ours),
            split=settings.eval.split,
            against=against,
            comparison=compare(episodes, their_episodes),
            harnesses=harnesses,
            spread=max(outcomes) - min(outcomes) if harnesses else None,
            demonstrations=_save_successes(episodes, agent, folder) if settings.eval.demonstrations else None,
            out=str(folder.path),
        )
        folder.finish_evaluation(report)
        return report


def _evaluate_model(
    name: str, model: ModelSettings, agent: Agent, folder: RunFolder
) -> tuple[ModelEvaluation, list[Episode]]:
    run = agent.run
    folder.write_recipe(run.recipe)
    log_tool_formats(agent.harnesses)
    evaluator = Evaluator(agent, folder)
    episodes = evaluator.episodes(name, run.eval_datasets())
    ood = evaluator.out_of_domain(name)
    formats = {label: harness.prompt.tool_format for label, harness in agent.harnesses.items()}
    evaluation = ModelEvaluation(
        **vars(summarise(episodes)),
        model=model.name,
        commit=commit_of(model, run.commits),
        harness=agent.harness_digest,
        tool_formats=formats,
        ood=ood,
    )
    return evaluation, episodes


def _evaluate_harness(
    name: str, recipe: Recipe, commits: Commits, baseline: list[Episode], folder: RunFolder
) -> HarnessEvaluation:
    """Evaluate one of `eval.harnesses`, and compare it with the episodes in the recipe's own harness."""
    with agent_for(recipe, commits) as agent:
        try:
            episodes = Evaluator(agent, folder).episodes(f"{HARNESS}{name}", agent.run.eval_datasets())
        except NothingScored:  # a harness that does not work is a result, and the others still count
            log.warning("No episode in the harness %s could be scored.", name)
            episodes = folder.episodes(f"{HARNESS}{name}-unfinished") or []
    comparison = compare(episodes, baseline)
    return HarnessEvaluation(
        **vars(summarise(episodes)),
        harness=agent.harness_digest,
        gain=comparison.outcome if comparison else None,
    )


def _save_successes(episodes: list[Episode], agent: Agent, folder: RunFolder) -> int:
    """Write the solved episodes as demonstrations, and return how many there are."""
    if any(episode.task.split != "train" for episode in episodes):
        log.warning("These demonstrations solve held-out tasks. To train on some, set eval.split=train.")
    call_formats = {label: harness.prompt.call_format for label, harness in agent.harnesses.items()}
    lines = demonstration_lines(episodes, call_formats)
    folder.write_demonstrations(lines)
    return len(lines)
