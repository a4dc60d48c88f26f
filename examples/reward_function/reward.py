"""A data file and reward functions, written as they would be for TRL."""

import re


def correct(completions: list[str], plural: list[str], **_: object) -> list[float]:
    """Its name says that it gives the success rate. Any column of the file can be a parameter."""
    last_words = [re.findall(r"\w+", completion.lower())[-1:] for completion in completions]
    return [float(last == [right]) for last, right in zip(last_words, plural, strict=True)]


def brief(completions: list[str], **_: object) -> list[float]:
    """It adds to the total reward, with the weight that the recipe gives it."""
    return [1 / max(1, len(completion.split())) for completion in completions]


rewards = [correct, brief]
