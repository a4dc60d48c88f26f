"""Reasoning between <think> tags. Some templates open the tag themselves, so a reply may only close it."""

OPEN = "<think>"
CLOSE = "</think>"
FORCED_CLOSE = f"\n{CLOSE}\n\n"


def is_thinking(text: str) -> bool:
    return text.rfind(OPEN) > text.rfind(CLOSE)


def without_reasoning(reply: str, opening: str = "") -> str:
    """`opening` is what the template wrote just before the reply."""
    if is_thinking(opening + reply):
        return ""
    _, closed, answer = reply.rpartition(CLOSE)
    return answer.lstrip("\n") if closed else reply
