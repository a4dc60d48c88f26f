"""Reward functions for GSM8K in TRL's style, with the format first and correctness last."""

import re
from decimal import Decimal

NUMBER = r"\d[\d,]*(?:\.\d+)?"
EQUATION = rf"\$?{NUMBER}(?: ?[-+*/x] ?\$?{NUMBER})+ ?= ?\$?-?{NUMBER}"
MAX_WORDS = 40

Completion = str | list[dict[str, str]]  # a chat if the prompt is one


def format_reward(completions: list[Completion], **kwargs: object) -> list[float]:
    """1 for an equation and nothing else. A small model seldom starts there, so it gets credit on the way."""
    return [_format(_text(completion)) for completion in completions]


def brevity_reward(completions: list[Completion], **kwargs: object) -> list[float]:
    """From 0.25 for no words down to 0 for `MAX_WORDS`."""
    counts = [len(_text(completion).split()) for completion in completions]
    return [0.25 * max(0.0, 1 - count / MAX_WORDS) for count in counts]


def correctness_reward(completions: list[Completion], answer: list[str], **kwargs: object) -> list[float]:
    """1 if the last number is the right one, with which GSM8K's worked solution ends too."""
    return [
        float(_last_number(_text(completion)) == _last_number(solution))
        for completion, solution in zip(completions, answer, strict=True)
    ]


reward_funcs = [format_reward, brevity_reward, correctness_reward]


def _text(completion: Completion) -> str:
    text = completion if isinstance(completion, str) else completion[0]["content"]
    return text.strip()


def _format(text: str) -> float:
    if re.fullmatch(rf"{EQUATION}\.?", text):
        return 1.0
    if re.match(EQUATION, text):
        return 0.75
    if re.search(rf"{EQUATION}\.?$", text):
        return 0.5
    return 0.25 if re.search(EQUATION, text) else 0.0


def _last_number(text: str) -> Decimal | None:
    numbers = re.findall(rf"(?:(?<!\d)-)?{NUMBER}", text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None
