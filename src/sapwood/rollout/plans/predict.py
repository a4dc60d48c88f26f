"""RWML: the model guesses what its own actions led to, and is rewarded for a guess that means the same."""

import asyncio
from collections.abc import Sequence
from statistics import fmean
from typing import Protocol

from sapwood.chat.reasoning import without_reasoning
from sapwood.core.background import gather
from sapwood.core.digest import derive_seed
from sapwood.core.episode import Group, Score, Turn
from sapwood.harness.conversation import SamplingContext
from sapwood.rollout.table import Slot, Table
from sapwood.rollout.transitions import Exercise, exercises_in

EASY = 0.75  # the share of right guesses from which a transition counts as known


class Embedder(Protocol):
    def similarities(self, firsts: Sequence[str], seconds: Sequence[str]) -> list[float]: ...


async def predict(
    table: Table,
    *,
    tasks_per_step: int,
    group_size: int,
    refills: int,
    embedder: Embedder,
    max_distance: float,
    keep_easy: float,
    prediction_prompt: str,
    prediction_tokens: int,
) -> list[Group]:
    async def quiz(slot: Slot, exercise: Exercise) -> Group:
        guesses = await gather(_guess(table, slot, exercise, prediction_tokens, n) for n in range(group_size))
        texts = [text for _, text in guesses]
        likeness = await asyncio.to_thread(embedder.similarities, texts, [exercise.answer] * group_size)
        scores = [Score(float(1 - cosine < max_distance)) for cosine in likeness]
        turns = (turns for turns, _ in guesses)
        return Group(
            slot.id, tuple(table.record(slot, "prediction", *p) for p in zip(turns, scores, strict=True))
        )

    played = await table.play_each(table.deal(tasks_per_step), 1)
    exercises = list(exercises_in((e for group in played for e in group.episodes), prediction_prompt))
    table.rng.shuffle(exercises)
    kept: list[Group] = []
    for _ in range(1 + refills):
        chosen = [exercises.pop() for _ in range(min(len(exercises), tasks_per_step - len(kept)))]
        slots = [table.seat(exercise.episode.task, exercise.episode.env) for exercise in chosen]
        for group in await gather(map(quiz, slots, chosen)):
            if group.rewards and (fmean(group.rewards) < EASY or table.rng.random() < keep_easy):
                kept.append(group)
    return kept


async def _guess(
    table: Table, slot: Slot, exercise: Exercise, max_tokens: int, number: int
) -> tuple[list[Turn], str]:
    recipe, client = table.room.recipe, table.room.harnesses[slot.env].token_client
    conversation = client.with_token_cap(max_tokens).new_conversation()
    context = SamplingContext(derive_seed(recipe.seed, slot.id, number), recipe.rollout.temperature)
    turn = await conversation.reply(exercise.messages, context)
    return ([turn], without_reasoning(turn.reply, conversation.prefill)) if turn else ([], "")
