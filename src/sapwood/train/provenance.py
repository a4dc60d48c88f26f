"""What a run is made of, as digests and versions for run.json."""

from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from typing import TYPE_CHECKING

from sapwood.algorithms.method import Method
from sapwood.config.algorithm_table import changed_keys
from sapwood.config.objects.files import comparable
from sapwood.config.secrets import without_secrets
from sapwood.core.digest import digest
from sapwood.runs.records import PartDigests, RunAttempt
from sapwood.runtime.context import RunContext

if TYPE_CHECKING:
    from sapwood.runtime.local_agent import LocalAgent


def describe_attempt(
    agent: "LocalAgent", methods: Sequence[Method], from_step: int, *, served: bool
) -> RunAttempt:
    run = agent.run
    roles = {role: policy.digest for role, policy in agent.role_policies.policies.items()}
    algorithms = [(changed_keys(without_secrets(method.settings)), method.code_digests) for method in methods]
    parts = PartDigests(
        tasks=tasks_digest(run, methods),
        state=run.state_digest,
        verifier=verifier_digest(run),
        harness=agent.harness_digest,
        algorithm=digest(comparable(algorithms)),
        configuration=digest(comparable(without_secrets(run.recipe).model_dump())),
        model=digest(agent.policy.digest, roles) if roles else agent.policy.digest,
    )
    return RunAttempt(
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        from_step=from_step,
        parts=parts,
        hardware=agent.describe_hardware(),
        layout=_describe_layout(agent),
        versions={name: version(name) for name in ("sapwood", "torch", "transformers")},
        served=served,
        commits=dict(run.commits),
    )


def verifier_digest(run: RunContext) -> str:
    return digest([env.tasks.source.verifier_digest() for env in run.envs])


def tasks_digest(run: RunContext, methods: Sequence[Method]) -> str:
    """Return a digest of the run's tasks, and of any data that its pieces have loaded."""
    data = [value for method in methods for piece in method.pieces.values() for value in piece.data.values()]
    data_digests = [value.digest for value in data if hasattr(value, "digest")]
    return digest(run.tasks_digest, data_digests) if data_digests else run.tasks_digest


def _describe_layout(agent: "LocalAgent") -> str:
    network = agent.policy.network
    if network.why_flat:
        return f"flat rows, as {network.why_flat}"
    return "token tree, block-sparse" if network.sparse_attention else "token tree"
