"""What a run is made of, for its record."""

from datetime import UTC, datetime
from importlib.metadata import version

from sapwood.core.digest import digest
from sapwood.runs.folder import without_secrets
from sapwood.runs.records import Attempt, Parts
from sapwood.train.agent import Agent
from sapwood.train.stage import Stage


def describe_attempt(stage: Stage, agent: Agent, from_step: int) -> Attempt:
    recipe, source, harness = without_secrets(stage.recipe), stage.tasks.source, agent.harness
    parts = Parts(
        tasks=stage.tasks.digest(),
        state=digest(source.code_digest(), recipe.env.options),
        verifier=source.verifier_digest(),
        harness=digest(
            recipe.harness.model_dump(),
            harness.template.source,
            [(message.speaker, message.text) for message in harness.preamble],
            harness.calls and harness.calls.schemas(),
        ),
        algorithm=digest(recipe.algorithm.model_dump()),
        configuration=digest(recipe.model_dump()),
        model=agent.policy.digest,
    )
    why_flat = agent.policy.network.why_flat
    return Attempt(
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        from_step=from_step,
        parts=parts,
        hardware=str(agent.policy.hardware),
        layout=f"flat rows, as {why_flat}" if why_flat else "token tree",
        versions={name: version(name) for name in ("sapwood", "torch", "transformers")},
    )
