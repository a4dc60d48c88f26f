"""A frozen model's log-probs of the tokens that the policy sampled."""

from collections.abc import Sequence

from torch import Tensor

from sapwood.config.settings import LearnerSettings
from sapwood.core.episode import Episode, Row
from sapwood.core.errors import InputError
from sapwood.core.metrics import Estimates
from sapwood.learn.episode_rows import episode_rows, read_outputs
from sapwood.learn.packing import Packer
from sapwood.model.policy import Policy
from sapwood.model.prefixes import SharedPrefixes


class FrozenScorer:
    """Scores episodes on the token tree, as the learner does, so a shared prefix is computed once."""

    def __init__(self, model: Policy, settings: LearnerSettings, temperature: float) -> None:
        self.model = model
        self._packer = Packer(model.network, settings)
        self._temperature = temperature

    def logprobs(self, episodes: Sequence[Episode]) -> Estimates:
        def forward(rows: Sequence[Row], prefixes: SharedPrefixes) -> Tensor:
            logprobs, _ = self.model.network.logprobs(rows, self._temperature, prefixes)
            return logprobs

        return read_outputs(episodes, episode_rows(episodes), self._packer, forward)

    def check_can_score(self, policy: Policy, max_context_tokens: int | None) -> None:
        """Refuse a policy whose tokens this model would misread."""
        name = self.model.settings.name
        if not policy.tokenizer.get_vocab().items() <= self.model.tokenizer.get_vocab().items():
            raise InputError(
                f"{name} has another tokenizer than the model that is trained, so it cannot score "
                "that model's tokens. Name one of the same family.",
                "model",
            )
        if policy.network.vision and not self.model.network.vision:
            raise InputError(
                f"{name} reads no images, and the model that is trained does. Name one that does.", "model"
            )
        limit = self.model.context_limit
        if limit < min(policy.context_limit, max_context_tokens or policy.context_limit):
            raise InputError(
                f"{name} reads only {limit} tokens. Set harness.max_context_tokens={limit} or less.", "model"
            )
