"""The local models of the roles that do not use the shared weights."""

from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from sapwood.config.harness import HarnessSettings
from sapwood.config.roles import RoleSettings
from sapwood.harness.harness import Harness
from sapwood.model.policy import Policy
from sapwood.model.sampler import MEMORY_SHARE, LocalSampler
from sapwood.rollout.loaded_env import LoadedEnv
from sapwood.runtime.context import ROLES

T = TypeVar("T")


class RolePolicies:
    def __init__(self, policies: Mapping[str, Policy], cache_gb: float | None = None) -> None:
        """By role. Together their caches take as much as the shared model's."""
        self.policies = policies
        distinct = list(dict.fromkeys(policies.values()))
        self._samplers = {
            policy: LocalSampler(
                policy, (cache_gb or MEMORY_SHARE * policy.hardware.memory_bytes / 1e9) / len(distinct)
            )
            for policy in distinct
        }

    @property
    def trained(self) -> dict[str, Policy]:
        return {role: policy for role, policy in self.policies.items() if policy.trained}

    def harness(self, loaded_env: LoadedEnv, settings: HarnessSettings) -> Harness:
        """For `loaded_env.role`."""
        sampler = self._samplers[policy := self.policies[loaded_env.role]]
        limit = min(policy.context_limit, sampler.capacity)
        return loaded_env.local_harness(settings, policy.processor, sampler, limit, policy.stop_ids)

    def serve(self, work: Future[T], shared: Callable[[Future[T]], T]) -> T:
        """Each samples on a thread of its own, while `shared` sees `work` through on this one."""
        if not self._samplers:
            return shared(work)
        with ThreadPoolExecutor(len(self._samplers), "sapwood-role") as threads:
            serving = [threads.submit(sampler.serve, work) for sampler in self._samplers.values()]
            try:
                return shared(work)
            except CancelledError:  # a sampler that fails cancels the work
                errors = (one.exception() for one in serving)
                raise next(
                    (e for e in errors if not isinstance(e, CancelledError | None)), CancelledError()
                ) from None
            finally:
                work.cancel()

    def export(self, folder: Path, roles: Mapping[str, RoleSettings]) -> None:
        for role, policy in self.policies.items():
            if roles[role].is_saved:
                policy.export(folder / ROLES / role, samples_on=False)
