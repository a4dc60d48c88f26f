"""On-policy distillation: the student samples, and a teacher scores each of the student's own tokens.

A token's advantage is minus its reverse KL, log teacher(token) - log student(token). That is a signal for
every token, where a reward is one number for a whole episode, so the reward is not used, and a group may have
one episode.

This file uses public names alone. A copy of it works from anywhere, as `algorithm.name=opd.py:OPD`.
"""

from collections.abc import Iterator, MutableMapping, Sequence
from statistics import fmean

from pydantic import Field

from sapwood import Credited, Episode, Group
from sapwood.algorithms import FrozenModel, ModelName, Models, Needs, Options, Preset, piece


class DistillationOptions(Options):
    teacher: ModelName = Field(
        min_length=1,
        description="The model that scores the student's tokens: a folder, or a name on the hub. "
        "It must have the student's tokenizer.",
    )


def load_teacher(models: Models, *, options: DistillationOptions) -> FrozenModel:
    return models.frozen(options.teacher)


@piece(
    "credit",
    "opd",
    needs=Needs(own_samples=True, ignores_rewards=True),
    extras={"teacher_model": load_teacher},
)
def opd_advantages(
    groups: Sequence[Group], *, teacher_model: FrozenModel, metrics: MutableMapping[str, float]
) -> Iterator[Credited]:
    episodes = [episode for group in groups for episode in group.episodes]
    teacher_logprobs = teacher_model.logprobs(episodes)

    divergences: list[float] = []
    for episode in episodes:
        pairs = zip(sampler_logprobs(episode), teacher_logprobs[episode.id], strict=True)
        # The student drew the token, so this difference is a one-sample estimate of KL(student || teacher).
        token_kls = [of_student - of_teacher for of_student, of_teacher in pairs]
        divergences += token_kls
        # The discount is 0. Adding the KL of later tokens would remove a bias, and add much variance.
        yield Credited(episode, [-kl for kl in token_kls])

    if divergences:
        metrics["distillation/reverse_kl"] = fmean(divergences)


def sampler_logprobs(episode: Episode) -> list[float]:
    # A token that the harness wrote has no log-prob, and is not trained.
    return [logprob for turn in episode.turns for logprob in turn.sampler_logprobs if logprob is not None]


# With one update on a batch the ratio is 1, so this loss gives the plain policy gradient.
OPD = Preset("opd", credit=opd_advantages, loss="clip")
