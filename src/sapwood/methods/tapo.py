"""TAPO: beside RL, a supervised update that predicts what followed each of the step's actions."""

import random
from collections.abc import Sequence
from dataclasses import replace

from sapwood.algorithms import piece
from sapwood.algorithms.auxiliary import Exercise
from sapwood.algorithms.transitions import transitions_in
from sapwood.core.episode import Episode


@piece("auxiliary", "transitions")
def transitions(
    episodes: Sequence[Episode], *, prediction_prompt: str, shuffle_labels: bool, rng: random.Random
) -> list[Exercise]:
    exercises = list(transitions_in(episodes, prediction_prompt))
    answers = [exercise.answer for exercise in exercises]
    if shuffle_labels:
        rng.shuffle(answers)
    return [replace(exercise, answer=answer) for exercise, answer in zip(exercises, answers, strict=True)]
