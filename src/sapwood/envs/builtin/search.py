"""Questions that take several searches of a BM25 index."""

import functools
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic import PositiveInt

from sapwood import verifiers
from sapwood.core.env import Step, ToolCall
from sapwood.core.episode import Score
from sapwood.core.errors import InputError
from sapwood.core.extras import optional
from sapwood.core.task import Column, Task
from sapwood.envs.builtin.directory import CITIES, NAMES
from sapwood.envs.files import read_tasks
from sapwood.envs.questions import ANSWER, QUESTION
from sapwood.envs.splits import generated
from sapwood.envs.tools import ToolEnv, tool

CONTEXT = Column("context", ("passages", "text", "contents"))
BOOKS = "Ashes Bells Dawn Embers Frost Harvest Ivy Lanterns Mirrors Rain Shadows Thorns Tides Winter".split()


class Search(ToolEnv):
    """Each task's own passages are searched, unless `corpus` names a file of passages for all."""

    instructions = "Search for the facts that the question needs, then answer in a few words."

    def __init__(self, corpus: str | None = None, results: PositiveInt = 2) -> None:
        optional("bm25s", "search")
        self.corpus = _corpus(corpus) if corpus else None
        self.results, self.answered = results, ""
        # With passages of its own, a task is its passages: the same question may have another answer.
        context = replace(CONTEXT, required=not corpus, identifies=not corpus)
        self.columns = (
            replace(QUESTION, identifies=bool(corpus)),
            ANSWER,
            context,
            Column("supporting_facts", required=False),
        )

    def reset(self, task: Task, seed: int) -> str:
        self.index = self.corpus or Index(_passages(task.data))
        return str(task.data["question"])

    @tool
    def search(self, query: str) -> str | Step:
        """Find the passages that match the query best."""
        if not self.index.passages:
            return Step("This task has no passages.", status="tool_error")
        return "\n".join(self.index.best(query, self.results)) or "Nothing was found."

    @tool(ends=True)
    def answer(self, text: str) -> None:
        """Give the final answer."""
        self.answered = text

    def verify(self, task: Task) -> Score:
        return verifiers.exact(self.answered, task.data["answer"])

    def tasks(self) -> Iterator[Task]:
        return generated(_draw, 2000)

    def examples(self) -> list[Task]:
        return [] if self.corpus else [Task("example", _draw(random.Random("example")))]

    def reference(self, task: Task) -> list[ToolCall]:
        facts = task.data.get("supporting_facts", [])
        titles = facts["title"] if isinstance(facts, Mapping) else [title for title, _ in facts]
        searches = [ToolCall("search", {"query": title}) for title in dict.fromkeys(titles)]
        return [*searches, ToolCall("answer", {"text": self.expected(task)})]

    def expected(self, task: Task) -> str:
        return str(answer[0] if isinstance(answer := task.data["answer"], list) else answer)


class Index:
    def __init__(self, passages: Sequence[str]) -> None:
        self.passages = list(dict.fromkeys(passages))
        self._bm25 = optional("bm25s", "search").BM25()
        if self.passages:
            self._bm25.index([_words(passage) for passage in self.passages], show_progress=False)

    def best(self, query: str, count: int) -> list[str]:
        if not (words := _words(query)):
            return []
        scores = self._bm25.get_scores(words)
        return [self.passages[i] for i in (-scores).argsort(kind="stable")[:count] if scores[i] > 0]


@functools.cache
def _corpus(path: str) -> Index:
    return Index([passage for row in read_tasks(path, [CONTEXT], {}) for passage in _passages(row.data)])


def _passages(row: Mapping[str, Any]) -> list[str]:
    """From one text, a list of texts, or HotpotQA's titles and sentences in either of their layouts."""
    context = row["context"]
    if isinstance(context, str):
        return [f"{row['title']}: {context}" if row.get("title") else context]
    try:
        entries = zip(context["title"], context["sentences"], strict=True) if "title" in context else context
        return [entry if isinstance(entry, str) else f"{entry[0]}: {''.join(entry[1])}" for entry in entries]
    except (LookupError, TypeError, ValueError):
        raise InputError(
            f"The context {context!r:.80} cannot be read. Give a list of texts.", "tasks"
        ) from None


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def _draw(rng: random.Random) -> dict[str, Any]:
    books, writers, cities = (rng.sample(words, 4) for words in (BOOKS, NAMES, CITIES))
    context = [
        [book, [f"{book} is a book by {writer}."]] for book, writer in zip(books, writers, strict=True)
    ]
    context += [[name, [f"{name} was born in {city}."]] for name, city in zip(writers, cities, strict=True)]
    return {
        "question": f"Where was the writer of {books[0]} born?",
        "answer": cities[0],
        "context": sorted(context),
        "supporting_facts": [[books[0], 0], [writers[0], 0]],
    }
