"""Real chat templates on a small tokenizer, and a sampler that follows a script."""

import asyncio
import functools
from importlib.util import find_spec
from pathlib import Path

import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from sapwood.config.loader import load_recipe
from sapwood.core.episode import Episode, Score, Turn
from sapwood.core.sampling import Sample
from sapwood.core.task import Task
from sapwood.envs import scripted
from sapwood.rollout.harnesses import local_harness
from sapwood.rollout.runner import Runner
from sapwood.rollout.task_order import TaskDataset, evaluation_requests
from sapwood.runtime.lifecycle import open_run

ENVS = Path(__file__).with_name("envs.py")
METHODS = ENVS.with_name("methods.py")

_QWEN = (None, "<|endoftext|>", "<|im_end|>", ["<|im_start|>"])
_LLAMA = ("<|begin_of_text|>", "<|end_of_text|>", "<|eot_id|>", ["<|start_header_id|>", "<|end_header_id|>"])
_GEMMA = ("<bos>", "<eos>", "<end_of_turn>", ["<start_of_turn>"])
# For each template: the first token, the end of a text, the end of a turn, and other control tokens.
TEMPLATES = {
    "qwen2_5": _QWEN,
    "qwen3": _QWEN,
    "llama3": _LLAMA,
    "llama3_1": _LLAMA,
    "gemma": _GEMMA,
    "gemma3": _GEMMA,
}


@functools.cache
def tokenizer_for(name):
    first, last, end_of_turn, others = TEMPLATES.get(name, _QWEN)
    template = (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text("utf-8")
    core = Tokenizer(models.BPE())
    words = pre_tokenizers.Split(Regex(r" ?\w+| ?[^\s\w]+|\n+|\s"), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=[token for token in (first, last, end_of_turn, *others) if token],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([template, "hello there again done\n\n", "again", "echo", "done"], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token=first, eos_token=last, chat_template=template
    )


def end_of_turn(name):
    return tokenizer_for(name).convert_tokens_to_ids(TEMPLATES.get(name, _QWEN)[2])


class Scripted:
    """Gives each episode the replies in order: text, which ends with a stop token, or exact ids."""

    def __init__(self, replies, template="qwen2_5"):
        tokenizer = tokenizer_for(template)
        self.replies = [
            [*tokenizer.encode(reply), end_of_turn(template)] if isinstance(reply, str) else reply
            for reply in replies
        ]
        self.requests = []
        self._given = {}

    async def sample(self, request):
        self.requests.append(request)
        count = self._given[asyncio.current_task()] = self._given.get(asyncio.current_task(), 0) + 1
        ids = tuple(self.replies[min(count, len(self.replies)) - 1][: request.max_tokens])
        return Sample(ids, (-0.5,) * len(ids), "stop" if ids[-1] in request.stop_ids else "length", 0)


def recipe_for(env, **overrides):
    """Overrides are written `harness__max_turns=2`."""
    changes = {key.replace("__", "."): value for key, value in overrides.items()}
    return load_recipe(ENVS.with_name("bare.toml"), {"env.name": f"{ENVS}:{env}"} | changes)


def play(env, replies, *, template="qwen2_5", count=1, context_limit=4096, **overrides):
    """Episodes on the environment's first `count` tasks."""
    sampler = replies if isinstance(replies, Scripted) else Scripted(replies, template)
    recipe = recipe_for(env, **overrides)
    with open_run(recipe) as run:
        (loaded_env,) = run.envs
        harness = local_harness(loaded_env, recipe.harness, tokenizer_for(template), sampler, context_limit)
        runner = Runner({"": harness}, {"": loaded_env.pool}, recipe.rollout)
        return run.wait(
            runner.play_evaluation(
                evaluation_requests([TaskDataset(loaded_env.tasks.tasks[:count])], seed=0), 1.0
            )
        )


def episode_of(reward, *, group="g", id="e", replies=((5, 6),), kept=None, ending="done"):
    """A made-up episode. Any number can be its reward, as shaping; None leaves it unscored."""
    turns = []
    length = 0
    for reply in replies:
        length = length if kept is None else min(kept, length)
        turns.append(Turn((), length, (1, 2), tuple(reply), (-1.0,) * len(reply), "", "stop", 0))
        length += 2 + len(reply)
    score = None if reward is None else Score(0.0, {"bonus": reward})
    return Episode(id, group, Task("t", {}), 0, tuple(turns), ending, score)


def play_moves(env, moves=None, task=0, **overrides):
    """Fixed replies on one task of any environment; by default its reference solution."""
    changes = {key.replace("__", "."): value for key, value in overrides.items()}
    recipe = load_recipe(ENVS.with_name("bare.toml"), {"env.name": env, "harness.examples": False} | changes)
    with open_run(recipe) as run:
        (loaded_env,) = run.envs
        chosen = loaded_env.tasks.tasks[task]
        reference = loaded_env.tasks.env.reference(chosen) if moves is None or callable(moves) else None
        script = moves(reference) if callable(moves) else reference or moves
        return run.wait(scripted.play_moves(script, chosen, loaded_env.tasks.env, loaded_env.pool))
