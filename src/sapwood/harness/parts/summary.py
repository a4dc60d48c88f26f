"""`harness.context = "summary"`: the model sums up its older turns, which then leave its context."""

from dataclasses import replace

from sapwood.harness.base import BaseHarness
from sapwood.harness.history import History
from sapwood.harness.trace import Trace


async def summarise_if_due(history: History, harness: BaseHarness, trace: Trace) -> History:
    """The history with its older window summed up, once a second window has filled.

    In between the context only grows, so its tokens stay in the sampler's cache.
    """
    if harness.settings.context != "summary":
        return history
    window = harness.settings.window
    unsummarised = history.counted[history.summarised :]
    if len(unsummarised) < 2 * window:
        return history
    request = history.as_text(unsummarised[:window])
    if history.summary:
        request = f"Earlier summary: {history.summary}\n{request}"
    summary = await harness.auxiliary_calls.ask("summary", request, trace)
    return replace(history, summary=summary, summarised=history.summarised + window)
