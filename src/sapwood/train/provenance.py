"""What a run is made of, for its record."""

from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from typing import TYPE_CHECKING

from sapwood.config.secrets import without_secrets
from sapwood.core.digest import digest
from sapwood.runs.records import PartDigests, RunAttempt
from sapwood.runtime.context import RunContext
from sapwood.train.algorithm import Algorithm

if TYPE_CHECKING:
    from sapwood.runtime.local_agent import LocalAgent


def describe_attempt(
    agent: "LocalAgent", algorithms: Sequence[Algorithm], from_step: int, *, served: bool
) -> RunAttempt:
    run = agent.run
    roles = {role: policy.digest for role, policy in agent.role_policies.policies.items()}
    parts = PartDigests(
        tasks=tasks_digest(run, algorithms),
        state=run.state_digest,
        verifier=digest([loaded_env.tasks.source.verifier_digest() for loaded_env in run.envs]),
        harness=agent.harness_digest,
        algorithm=digest(
            [(one.settings.model_dump(exclude_defaults=True), one.digests) for one in algorithms]
        ),
        configuration=digest(without_secrets(run.recipe).model_dump()),
        model=digest(agent.policy.digest, roles) if roles else agent.policy.digest,
    )
    return RunAttempt(
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        from_step=from_step,
        parts=parts,
        hardware=agent.describe_hardware(),
        layout=_layout(agent),
        versions={name: version(name) for name in ("sapwood", "torch", "transformers")},
        served=served,
    )


def tasks_digest(run: RunContext, algorithms: Sequence[Algorithm]) -> str:
    files = [file for algorithm in algorithms if (file := algorithm.file_digest)]
    return digest(run.tasks_digest, files) if files else run.tasks_digest


def _layout(agent: "LocalAgent") -> str:
    network = agent.policy.network
    if network.why_flat:
        return f"flat rows, as {network.why_flat}"
    return "token tree, block-sparse" if network.sparse else "token tree"
