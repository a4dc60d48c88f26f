"""Reference solutions, played in the real environment: worked examples, and data for a warm start."""

from collections.abc import Sequence
from dataclasses import dataclass

from sapwood.chat.calls import BadCall, CallFormat
from sapwood.core.env import Action, Env, ToolCall
from sapwood.core.errors import InputError
from sapwood.core.task import Task
from sapwood.envs.live import EnvPool, Outage


@dataclass(frozen=True)
class Exchange:
    observation: Sequence[str]
    reply: str


Demonstration = tuple[Exchange, ...]


async def demonstrate(task: Task, env: Env, pool: EnvPool, calls: CallFormat | None) -> Demonstration:
    """Play the task's reference solution, and insist that it earns full success."""

    def refuse(problem: str) -> InputError:
        return InputError(
            f"The reference solution of task {task.id} {problem}. Mend the environment.", "tasks"
        )

    try:
        solution = list(env.reference(task) or ())
    except Exception as error:
        raise refuse(f"raised {type(error).__name__}: {error}") from error
    if not solution:
        raise refuse("is missing: worked examples and model.name=tiny need reference(task)")
    exchanges = []
    try:
        async with pool.open(task) as live:
            observation: Sequence[str] = [await live.reset(0)]
            for move in solution:
                reply = calls.write(move) if calls and isinstance(move, ToolCall) else move
                if not isinstance(reply, str):
                    raise refuse(f"holds {move!r:.80}, which is neither text nor a call to one of its tools")
                parsed = calls.parse(reply) if calls else ()
                if isinstance(parsed, BadCall):
                    raise refuse(f"holds the malformed call {reply!r:.80} ({parsed.kind})")
                exchanges.append(Exchange(observation, reply))
                observation = (await live.step(Action(reply, parsed))).observation
            success = (await live.verify()).success
    except Outage as outage:
        raise refuse(f"could not be played: {outage}") from None
    if success < 1:
        raise refuse(f"scores {success:g}, not 1")
    return tuple(exchanges)
