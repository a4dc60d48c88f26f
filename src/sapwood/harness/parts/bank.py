"""Memory-R1: for each new fact, the model adds, updates or deletes an entry of a bank, or does nothing."""

import re
from dataclasses import dataclass, field

from sapwood.harness.parts.auxiliary_calls import AuxiliaryCalls, mark_last_turn_invalid
from sapwood.harness.parts.notes import word_overlap
from sapwood.harness.trace import Trace

BANK_INSTRUCTIONS = (
    "Keep a memory of what may be asked later. Reply with add, update NUMBER, delete NUMBER or noop."
)
_OPERATION = re.compile(
    r"(?:add|noop|(?:update|delete) +(?P<number>\d{1,9}))\b[ :.]*(?P<text>.*)", re.IGNORECASE | re.ASCII
)


@dataclass
class MemoryBank:
    """The memory of one attempt. When it is full, the entry that was written longest ago is dropped."""

    calls: AuxiliaryCalls
    trace: Trace
    entries: list[str] = field(default_factory=list)  # oldest first

    def retrieve(self, query: str) -> list[str]:
        """The entries that are most like the query, oldest first."""
        return [self.entries[index] for index in self._nearest(query)]

    async def consider(self, fact: str) -> None:
        """Show the model a fact beside the nearest entries, and carry out the operation that it chooses."""
        settings = self.calls.settings
        index_by_number = dict(enumerate(self._nearest(fact), 1))
        lines = [f"{number}: {self.entries[index]}" for number, index in index_by_number.items()]
        request = "\n".join([*lines, f"New: {fact}"])
        choices = ["add", "noop"]
        choices += [f"{verb} {number}" for verb in ("update", "delete") for number in index_by_number]
        reply = await self.calls.ask(
            "memory",
            request,
            self.trace,
            settings.memory_tokens,
            choices=choices,
            instructions=BANK_INSTRUCTIONS,
        )

        operation = _OPERATION.match(reply)
        if operation is None or (operation["number"] and int(operation["number"]) not in index_by_number):
            mark_last_turn_invalid(self.trace)
            return
        # An update is a delete and then an add, which makes its entry the newest.
        if operation["number"]:
            del self.entries[index_by_number[int(operation["number"])]]
        if reply.lower().startswith(("add", "update")):
            self.entries.append(operation["text"] or fact)
            self.entries = self.entries[-settings.bank_size :]

    def _nearest(self, text: str) -> list[int]:
        """The indexes of the entries that share most words with the text. A tie goes to the newer."""
        indexes = range(len(self.entries))
        ranked = sorted(indexes, key=lambda index: (word_overlap(self.entries[index], text), index))
        return sorted(ranked[-self.calls.settings.bank_shown :])
