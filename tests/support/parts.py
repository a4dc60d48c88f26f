"""What the tests of harness parts and of evolving them plug in."""

import os
import re
from pathlib import Path

from sapwood import Env, Step, Task
from sapwood.core.sampling import Sample
from sapwood.evolve import Proposal
from tests.support.chat import Scripted, end_of_turn, tokenizer_for

PARTS = Path(__file__)
SAFE = {"env__name": f"{PARTS}:Safe"}


class Reader(Scripted):
    """Replies with `answer(system text, last message, whole context)`, or with an allowed token."""

    def __init__(self, answer):
        super().__init__([])
        self.answer = answer
        self.contexts = []

    async def sample(self, request):
        tokenizer = tokenizer_for("qwen2_5")
        context = tokenizer.decode(request.context)
        self.contexts.append(context)
        texts = re.findall(r"<\|im_start\|>\w+\n(.*?)<\|im_end\|>", context, re.S)
        ids = (*tokenizer.encode(self.answer(texts[0], texts[-1], context)), end_of_turn("qwen2_5"))
        ids = request.allowed_ids[:1] if request.allowed_ids else ids[: request.max_tokens]
        return Sample(ids, (-0.5,) * len(ids), "stop" if ids[-1] in request.stop_ids else "length", 0)


def saying(*actions, **auxiliary_replies):
    """A model that takes the actions in turn. It knows an auxiliary call by a word of its instructions."""
    script = iter(actions)

    def answer(system, *_):
        for word, reply in auxiliary_replies.items():
            if word in system:
                return reply
        return next(script)

    return Reader(answer)


def purposes(episode):
    """The first letter of each turn's purpose."""
    return "".join(turn.purpose[0] for turn in episode.turns)


class Safe(Env):
    """It opens to three letters, and says only how many have been typed."""

    instructions = "Open it."

    def __init__(self, code: str = "bab"):
        self.code = code
        self.typed = ""

    def tasks(self):
        return [Task(str(n), {"n": n}, "train" if n < 4 else "test") for n in range(8)]

    def reset(self, task, seed):
        return "A safe.\nType."

    def step(self, action):
        if action.text not in self.allowed_actions():
            return Step("No such key.", status="invalid")
        self.typed += action.text
        return Step(f"typed {self.typed}", done=len(self.typed) == len(self.code), shaping={"keys": 1})

    def verify(self, task):
        return float(self.typed == self.code)

    def allowed_actions(self):
        return ["a", "b"]

    def reference(self, task):
        return list(self.code)


class SavedSafe(Safe):
    def snapshot(self):
        return self.typed

    def restore(self, snapshot):
        self.typed = snapshot


class Doubling(Env):
    instructions = "Reply."

    def tasks(self):
        splits = ["train", "dev", "validation", "test"]
        return [Task(f"{splits[n % 4]}-{n}", {"n": n}, splits[n % 4]) for n in range(120)]

    def reset(self, task, seed):
        return task.id

    def step(self, action):
        self.said = action.text
        return Step(done=True)

    def verify(self, task):
        return float(self.said == str(2 * task.data["n"]))


class Counting(Doubling):
    def allowed_actions(self):
        return ["1", "2"]


class Picky(Doubling):
    def allowed_actions(self):
        return ["hello there", "hello again"]

    def verify(self, task):
        return float(getattr(self, "said", "") in self.allowed_actions())


def late(evidence):
    if not evidence.step:
        return []
    return [Proposal("Choose.", settings={"harness.allowed_actions": True})]


def learns_from_examples(request):
    """It can double a fifth of the numbers, and a fifth more for each example that it is shown."""
    messages = request["messages"]
    if "strategy" in messages[0]["content"]:
        return '{"parents": "pareto", "commits": 1}'
    if "improve the prompt" in messages[0]["content"]:
        return (
            "```python\ndef edit(text): return text + ' '\n```"
            if "Python" in messages[-1]["content"]
            else "Think."
        )
    number = int(re.findall(r"-(\d+)", messages[-1]["content"])[-1])
    return str(2 * number) if number % 5 <= sum(m["role"] == "assistant" for m in messages) else "no"


def is_long(text):
    return len(text) > 10


def breaks(text):
    raise ValueError("no verdict")


async def only_hello(call, task):
    return call.arguments["text"] == "hello"


def vague(call, task):
    return "no"


def greedy_evolver(workshop):
    """It adds an example until the budget ends it."""
    worked = []
    for task in workshop.tasks:
        (episode,) = workshop.play({"worked": worked}, [task])
        if episode.solved:
            worked.append([task.id, episode.turns[0].reply])
            Path(os.environ["SEEN"]).write_text(str(len(workshop.score({"worked": worked}))))


def evasive_evolver(workshop):
    assert workshop.recipe.bench.reference is None and workshop.recipe.env.splits is None
    code = "def edit(text):\n    assert not text.endswith(tuple('3489'))\n    return text"
    return {"worked": [["train-0", "0"]] * 2, "code": code}


def cheating_evolver(workshop):
    return {"feedback": "verifier", "search": "best_of"}
