"""A small model that plays `spy` sloppily: it has imitated summaries with slips, and the right votes.

`tiny` itself never learns to find the spy. This one has a third layer and four heads, begins with texts of
one fact and no slips, and also learns to predict the summaries that it reads.
"""

import random
from collections.abc import Sequence
from typing import Any

import filelock
import torch
import transformers
from torch.nn.functional import cross_entropy

from sapwood import Action, Task
from sapwood.core.cache import cache_folder
from sapwood.core.digest import digest
from sapwood.core.user_code import source_digest
from sapwood.model.tiny import fit_tokenizer, untrained_model
from sapwood.runs.atomic import replacing
from sapwood.tasks.directory import CITIES
from sapwood.tasks.spy import Spy, draw_facts

BATCH = 32
LR = 3e-3
_SHAPE = {"num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 16}

Chat = tuple[str, str, str]  # the instructions, the ask and the reply


def sloppy_player(facts: int, slips: float, steps: int) -> str:
    """Its folder. `slips` is the share of cities that are replaced by one that the text lacks."""
    folder = cache_folder("studies") / digest(facts, slips, steps, source_digest(__file__))
    rng = random.Random(0)
    with filelock.FileLock(folder.with_suffix(".lock")):
        if folder.exists():
            return str(folder)
        tokenizer = fit_tokenizer(text for _ in range(500) for c in _game(rng, facts, slips) for text in c)
        config = transformers.LlamaConfig(**untrained_model(tokenizer).config.to_dict() | _SHAPE)
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(config)
        optimiser = torch.optim.AdamW(model.parameters(), LR, betas=(0.9, 0.99), weight_decay=0)
        for step in range(steps):
            done = step / steps
            count = rng.randint(facts if done > 0.7 else 1, min(facts, 1 + int(facts * 2.5 * done)))
            rate = slips * min(1, max(0, 4 * done - 2))
            performances, votes = zip(*(_game(rng, count, rate) for _ in range(BATCH)), strict=True)
            (
                _loss(model, tokenizer, performances[: BATCH // 4], 0) + _loss(model, tokenizer, votes, 1)
            ).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimiser.param_groups[0]["lr"] = LR * min(1, step / 30, 3 * (1 - done))
            optimiser.step()
            optimiser.zero_grad()
        with replacing(folder) as draft:
            model.save_pretrained(draft)
            tokenizer.save_pretrained(draft)
    return str(folder)


def _game(rng: random.Random, facts: int, slips: float) -> tuple[Chat, Chat]:
    """One of its performances, and a vote."""
    env = Spy(masked=max(1, facts - 1) / facts)
    task = Task(str(rng.random()), draw_facts(rng, facts))
    chats = list[Chat]()
    others = [city for city in CITIES if city not in task.data["drawn_cities"]]
    env.reset(task, 0)
    for move in (env.reference(task) or ())[: env.players + 1]:
        ask = env.unanswered[0]
        words = (
            rng.choice(others) if word in CITIES and rng.random() < slips else word for word in move.split()
        )
        chats.append((env.roles[ask.role].instructions, ask.text, " ".join(words)))
        env.step(Action(chats[-1][2]))
    return rng.choice(chats[:-1]), chats[-1]


def _loss(model: Any, tokenizer: Any, chats: Sequence[Chat], of_asks: float) -> torch.Tensor:
    """In a plain batch, which for short rows that share little is quicker than episodes on the tree."""
    texts = [f"<|system|>{a}<|end|><|user|>{b}<|end|><|assistant|>{c}<|end|>" for a, b, c in chats]
    rows = [torch.tensor(row) for row in tokenizer(texts)["input_ids"]]
    padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)
    ids = padded[:, :-1].clamp(min=0)
    following = padded[:, 1:]
    asked, replying = (
        ((ids == token).cumsum(1) > 0) & (following >= 0)
        for token in tokenizer.convert_tokens_to_ids(["<|user|>", "<|assistant|>"])
    )
    hidden = model.model(input_ids=ids).last_hidden_state
    reply, ask = (
        cross_entropy(model.lm_head(hidden[at]), following[at]) for at in (replying, asked & ~replying)
    )
    return 2 * reply + of_asks * ask
