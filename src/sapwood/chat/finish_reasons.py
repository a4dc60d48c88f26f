"""What a server's `finish_reason` says about a reply."""

from typing import Literal

FinishKind = Literal["stop", "length", "filtered", "aborted"]

_COMPLETE = {
    "",
    "complete",
    "completed",
    "end",
    "end_turn",
    "eos",
    "eos_token",
    "function_call",
    "function_call_filter",  # Gemini's word for a malformed call, which is the model's own fault
    "malformed_function_call",
    "refusal",
    "stop",
    "stop_sequence",
    "tool_call",
    "tool_calls",
    "tool_use",
}
_TRUNCATED = {
    "length",
    "max_output_tokens",
    "max_tokens",
    "model_context_window_exceeded",
    "model_length",
    "repetition",  # vLLM cuts a reply that loops
}
_FILTERED = {
    "blocklist",
    "content_filter",
    "content_filtered",
    "guardrail_intervened",
    "prohibited_content",
    "recitation",
    "safety",
    "sensitive",
}


def classify_finish(reason: str | None) -> FinishKind:
    """What ended a reply. An unknown reason counts as aborted, so that half a reply is never scored."""
    word = (reason or "").partition(":")[0].lower()  # a detail may follow the colon
    if word in _COMPLETE:
        return "stop"
    if word in _TRUNCATED:
        return "length"
    return "filtered" if word in _FILTERED else "aborted"
