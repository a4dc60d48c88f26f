"""Reward functions for the tasks in plurals.csv, written as they would be for TRL.

Each gets a batch of completions, and any column of the file that it names as a parameter.
"""

import re


def correct(completions: list[str], plural: list[str], **kwargs: object) -> list[float]:
    """Give 1 if the last word is the plural. Its name tells Sapwood that this is the success rate."""
    return [
        float(_last_word(completion) == answer)
        for completion, answer in zip(completions, plural, strict=True)
    ]


def brief(completions: list[str], **kwargs: object) -> list[float]:
    """Give more for fewer words. It adds to the total reward, with the weight that the recipe gives it."""
    return [1 / max(1, len(completion.split())) for completion in completions]


rewards = [correct, brief]


def _last_word(text: str) -> str | None:
    words = re.findall(r"\w+", text.lower())
    return words[-1] if words else None
