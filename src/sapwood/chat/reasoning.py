"""Reasoning between <think> tags. Some templates open the tag themselves, so a reply may only close it."""

OPEN = "<think>"
CLOSE = "</think>"
FORCED_CLOSE = f"\n{CLOSE}\n\n"


def is_thinking(text: str) -> bool:
    """Whether the text ends inside its reasoning."""
    return text.rfind(OPEN) > text.rfind(CLOSE)


def without_reasoning(reply: str, prefill: str = "") -> str:
    """The answer that follows a reply's reasoning. `prefill` is what the template wrote just before it."""
    if is_thinking(prefill + reply):
        return ""
    _, closed, answer = reply.rpartition(CLOSE)
    return answer.lstrip("\n") if closed else reply
