"""On-policy distillation: the student samples, and a teacher scores each of the student's own tokens.

A token's advantage is minus its reverse KL, log teacher(token) - log student(token). That is a signal for
every token, where a reward is one number for a whole episode, so the method needs no reward and no group.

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


@piece("credit", "opd", needs=Needs(own_samples=True), extras={"teacher": load_teacher})
def reverse_kl(
    groups: Sequence[Group], *, teacher: FrozenModel, metrics: MutableMapping[str, float]
) -> Iterator[Credited]:
    episodes = [episode for group in groups for episode in group.episodes]
    teacher_logprobs = teacher.logprobs(episodes)

    divergences: list[float] = []
    for episode in episodes:
        pairs = zip(student_logprobs(episode), teacher_logprobs[episode.id], strict=True)
        # The student drew the token, so this difference is a one-sample estimate of KL(student || teacher).
        token_kls = [of_student - of_teacher for of_student, of_teacher in pairs]
        divergences += token_kls
        # A token answers only for itself. Later tokens' terms would remove a bias, and add much variance.
        yield Credited(episode, [-kl for kl in token_kls])

    if divergences:
        metrics["distillation/reverse_kl"] = fmean(divergences)


def student_logprobs(episode: Episode) -> list[float]:
    # A token that the harness wrote has no log-prob, and is not trained.
    return [logprob for turn in episode.turns for logprob in turn.sampler_logprobs if logprob is not None]


OPD = Preset("opd", credit=reverse_kl)
