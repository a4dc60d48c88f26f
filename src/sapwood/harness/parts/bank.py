"""Memory-R1: for each new fact, the model adds, updates or deletes an entry of a bank, or does nothing."""

import re
from dataclasses import dataclass, field, replace

from sapwood.harness.parts.auxiliary_calls import AuxiliaryCalls
from sapwood.harness.parts.notes import likeness
from sapwood.harness.trace import Trace

MANAGE = "Keep a memory of what may be asked later. Reply with add, update NUMBER, delete NUMBER or noop."
_OPERATION = re.compile(r"(?:add|noop|(update|delete) +(\d{1,9}))\b[ :.]*(.*)", re.I | re.A)


@dataclass
class Bank:
    """Each attempt has its own. When it is full, the entry that was written longest ago goes."""

    asides: AuxiliaryCalls
    trace: Trace
    entries: list[str] = field(default_factory=list)

    def nearest(self, text: str) -> list[int]:
        """The places of the entries that are shown beside it, oldest first."""
        ranked = sorted(range(len(self.entries)), key=lambda at: (likeness(self.entries[at], text), at))
        return sorted(ranked[-self.asides.settings.bank_shown :])

    async def consider(self, fact: str) -> None:
        settings = self.asides.settings
        shown = dict(enumerate(self.nearest(fact), 1))
        request = "\n".join(
            [*(f"{number}: {self.entries[at]}" for number, at in shown.items()), f"New: {fact}"]
        )
        choices = ["add", "noop", *(f"{verb} {number}" for verb in ("update", "delete") for number in shown)]
        reply = await self.asides.say(
            "memory", request, self.trace, settings.memory_tokens, choices=choices, instructions=MANAGE
        )
        if not (operation := _OPERATION.match(reply)) or (operation[1] and int(operation[2]) not in shown):
            self.trace.turns[-1] = replace(self.trace.turns[-1], status="invalid")
            return
        if operation[1]:
            del self.entries[shown[int(operation[2])]]
        if reply.lower().startswith(("add", "update")):
            self.entries = [*self.entries, operation[3] or fact][-settings.bank_size :]
