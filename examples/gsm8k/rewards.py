"""Reward functions for GSM8K in TRL's style, with the format first and correctness last."""

import re
from decimal import Decimal

NUMBER = r"\d[\d,]*(?:\.\d+)?"
EQUATION = rf"\$?{NUMBER}(?: ?[-+*/x] ?\$?{NUMBER})+ ?= ?\$?-?{NUMBER}"
MAX_WORDS = 40

Completion = str | list[dict[str, str]]  # a chat if the prompt is one


def format_reward(completions: list[Completion], **kwargs: object) -> list[float]:
    """Give 1 for an equation alone. A small model seldom starts there, so it gets partial credit."""
    return [_format_score(_text(completion)) for completion in completions]


def brevity_reward(completions: list[Completion], **kwargs: object) -> list[float]:
    """Give from 0.25 for no words down to 0 for `MAX_WORDS`."""
    word_counts = [len(_text(completion).split()) for completion in completions]
    return [0.25 * max(0.0, 1 - count / MAX_WORDS) for count in word_counts]


def correctness_reward(completions: list[Completion], answer: list[str], **kwargs: object) -> list[float]:
    """Give 1 if the last number is the right one, with which GSM8K's worked solution ends too."""
    return [
        float(_last_number(_text(completion)) == _last_number(solution))
        for completion, solution in zip(completions, answer, strict=True)
    ]


reward_funcs = [format_reward, brevity_reward, correctness_reward]


def _text(completion: Completion) -> str:
    text = completion if isinstance(completion, str) else completion[0]["content"]
    return text.strip()


def _format_score(text: str) -> float:
    if re.fullmatch(rf"{EQUATION}\.?", text):  # the whole reply
        return 1.0
    if re.match(EQUATION, text):  # at the start
        return 0.75
    if re.search(rf"{EQUATION}\.?$", text):  # at the end
        return 0.5
    if re.search(EQUATION, text):  # anywhere
        return 0.25
    return 0.0


def _last_number(text: str) -> Decimal | None:
    # A minus after a digit is a subtraction, and no sign.
    numbers = re.findall(rf"(?:(?<!\d)-)?{NUMBER}", text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None
