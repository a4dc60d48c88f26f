"""RWML: the model predicts what its own actions led to, and is rewarded if the prediction means the same."""

import asyncio
from collections.abc import Sequence
from statistics import fmean
from typing import Protocol

from pydantic import Field

from sapwood.algorithms import ModelName, Models, Needs, Options, piece
from sapwood.algorithms.auxiliary import Exercise
from sapwood.algorithms.transitions import transitions_in
from sapwood.chat.reasoning import without_reasoning
from sapwood.config.base import Positive, Share
from sapwood.core.background import gather
from sapwood.core.digest import derive_seed
from sapwood.core.episode import Group, Score, Turn
from sapwood.harness.conversation import SamplingContext
from sapwood.rollout.table import Slot, Table

EASY = 0.75  # the share of right predictions from which a transition counts as learnt


class RwmlOptions(Options):
    embedder: ModelName = Field(
        default="sentence-transformers/all-MiniLM-L6-v2",
        description="The encoder that compares a prediction with the observation. It reads 256 tokens and "
        "averages their states.",
    )
    max_distance: Positive = Field(
        default=0.2,
        description="The largest cosine distance at which a prediction is right. Lower it if different "
        "observations share most of their words, as the default encoder nearly ignores word "
        "order.",
    )
    keep_easy: Share = Field(
        default=0.1,
        description="The probability of keeping a transition on which 75% or more of the predictions are "
        "right. Others are drawn in its place, up to `refills` times.",
    )


class TextSimilarity(Protocol):
    def similarities(self, firsts: Sequence[str], seconds: Sequence[str]) -> list[float]: ...


def _load_embedder(models: Models, *, options: RwmlOptions) -> TextSimilarity:
    from sapwood.model.embedder import Embedder  # loads torch

    return Embedder(options.embedder)


@piece("plan", "predict", needs=Needs(single_agent=True), extras={"embedder": _load_embedder})
async def predict(
    table: Table,
    *,
    tasks_per_step: int,
    group_size: int,
    refills: int,
    prediction_prompt: str,
    prediction_tokens: int,
    embedder: TextSimilarity,
    options: RwmlOptions,
) -> list[Group]:
    """Play each task once for its transitions. A group is then `group_size` predictions of one of them."""

    async def predict_group(slot: Slot, transition: Exercise) -> Group:
        predictions = await gather(
            _predict(table, slot, transition, prediction_tokens, number) for number in range(group_size)
        )
        texts = [text for _, text in predictions]
        cosines = await asyncio.to_thread(embedder.similarities, texts, [transition.answer] * group_size)
        episodes = []
        for (turns, _), cosine in zip(predictions, cosines, strict=True):
            is_right = 1 - cosine < options.max_distance
            episodes.append(table.record(slot, "prediction", turns, Score(float(is_right))))
        return Group(slot.id, tuple(episodes))

    played = await table.play_each(table.deal(tasks_per_step), 1)
    episodes = [episode for group in played for episode in group.episodes]
    transitions = list(transitions_in(episodes, prediction_prompt))
    table.rng.shuffle(transitions)
    kept: list[Group] = []
    for _ in range(1 + refills):
        count = min(len(transitions), tasks_per_step - len(kept))
        chosen = [transitions.pop() for _ in range(count)]
        slots = [table.add_slot(transition.episode.task, transition.episode.env) for transition in chosen]
        for group in await gather(map(predict_group, slots, chosen)):
            if not group.rewards:
                continue
            if fmean(group.rewards) < EASY or table.rng.random() < options.keep_easy:
                kept.append(group)
    return kept


async def _predict(
    table: Table, slot: Slot, transition: Exercise, max_tokens: int, number: int
) -> tuple[list[Turn], str]:
    """Return the turn and its text, or nothing if the context has no room for a reply."""
    client = table.harness(slot.env).token_client
    conversation = client.with_token_cap(max_tokens).new_conversation()
    seed = derive_seed(table.recipe.seed, slot.id, number)
    turn = await conversation.reply(
        transition.messages, SamplingContext(seed, table.recipe.rollout.temperature)
    )
    if turn is None:
        return [], ""
    return [turn], without_reasoning(turn.reply, conversation.prefill)
