"""What `tiny` must know before it can play an environment."""

from collections.abc import Iterator

from sapwood import Action, Env, Step, Task
from sapwood.chat.calls import as_reply
from sapwood.core.env import Opening
from sapwood.core.message import Message
from sapwood.envs.builtin.directory import Directory
from sapwood.envs.scripted import Exchange, Playthrough
from sapwood.rollout.imagination import asking, briefing


class Mimicry(Env):
    """Teaches `tiny` to play the directory from a recorded episode, as the plan `imagine` asks it to."""

    def tasks(self) -> Iterator[Task]:
        return Directory().tasks()

    def reset(self, task: Task, seed: int) -> Opening:
        self.recorded, self.said = _recorded(task), list[str]()
        first = asking(as_reply(self.recorded.exchanges[0].move, None), self.recorded.opening)
        return [
            {"role": m.speaker, "content": m.text}
            for m in (*briefing(Directory.tools, [self.recorded]), first)
        ]

    def step(self, action: Action) -> Step:
        self.said.append(action.text)
        asked = self.recorded.exchanges[len(self.said) : -1]
        return Step(as_reply(asked[0].move, None)) if asked else Step(done=True)

    def verify(self, task: Task) -> float:
        return float(self.said == self.reference(task))

    def reference(self, task: Task) -> list[str]:
        return [exchange.results[0] for exchange in _recorded(task).exchanges[:-1]]


def _recorded(task: Task) -> Playthrough:
    opening = (directory := Directory()).reset(task, 0)
    *searches, answer = directory.reference(task)
    exchanges = [Exchange(call, [directory.search(**call.arguments)], "ok") for call in searches]
    return Playthrough([Message.of("user", opening)], [*exchanges, Exchange(answer, [""], "ok")], done=True)
