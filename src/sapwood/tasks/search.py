"""Questions that take several searches of a BM25 index."""

import functools
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic import PositiveInt

from sapwood.core.env import Opening, Step, ToolCall
from sapwood.core.episode import Score
from sapwood.core.errors import InputError
from sapwood.core.extras import optional
from sapwood.core.task import Column, Task
from sapwood.envs.datasets.splits import generate_tasks
from sapwood.envs.files import read_tasks
from sapwood.envs.files.columns import ColumnValues, LayoutColumn, TaskTable
from sapwood.envs.layouts import passages
from sapwood.envs.layouts.questions import QuestionLayout
from sapwood.envs.questions import ANSWER, QUESTION, as_opening, compare
from sapwood.envs.tools import ToolEnv, tool
from sapwood.tasks.directory import CITIES, NAMES

BOOKS = "Ashes Bells Dawn Embers Frost Harvest Ivy Lanterns Mirrors Rain Shadows Thorns Tides Winter".split()
TASKS = 2000
BOOKS_PER_TASK = 4
_GIVE_PASSAGES = "Give a list of texts, or of objects with a title and a text."


def _find_passages(table: TaskTable) -> dict[str, ColumnValues]:
    """Find the column of passages in a task file, and any column of their titles."""
    column = table.find("context", ("context", "passages", "text", "contents", *passages.NAMES, "content"))
    if column is None:
        return {}
    for place, value in zip(table.places, column.values, strict=True):
        if value is not None and passages.passages_in(value) is None and "context" in table.required:
            raise table.refusal(f"{place} has the {column.name} {value!r:.60}. {_GIVE_PASSAGES}")
    columns = {"context": column.mapped(passages.out_of_cell)}
    if column.mostly(lambda value: isinstance(value, str)):
        title = table.column("title")
        if title:
            columns["title"] = title
    return columns


CONTEXT = LayoutColumn("context", ("passages", "text", "contents"), layout=_find_passages)


class Search(ToolEnv):
    """Search over each task's own passages, or over the file that `corpus` names for all tasks."""

    instructions = "Search for the facts that the question needs, then answer in a few words."

    def __init__(self, corpus: str | None = None, results: PositiveInt = 2) -> None:
        optional("bm25s", "search")
        self.corpus = _corpus(corpus) if corpus else None
        self.results = results
        self.answered = ""
        # With passages of its own, a task is its passages: the same question may have another answer.
        context = replace(CONTEXT, required=not corpus, identifies=not corpus)
        self.columns = (
            replace(QUESTION, identifies=bool(corpus), layout=QuestionLayout(shows_passages=False)),
            ANSWER,
            context,
            Column("supporting_facts", required=False),
        )

    def reset(self, task: Task, seed: int) -> Opening:
        self.index = self.corpus or Bm25Index(_passages(task.data))
        return as_opening(task)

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
        return compare("exact", self.answered, task)

    def tasks(self) -> Iterator[Task]:
        return generate_tasks(_draw, TASKS)

    def examples(self) -> list[Task]:
        return [] if self.corpus else [Task("example", _draw(random.Random("example")))]

    def reference(self, task: Task) -> list[ToolCall]:
        facts = task.data.get("supporting_facts", [])
        if isinstance(facts, Mapping):
            titles = facts["title"]
        elif isinstance(facts, list):
            titles = [_title(fact) for fact in facts]
        else:
            titles = []
        searches = [ToolCall("search", {"query": title}) for title in dict.fromkeys(titles)]
        return [*searches, ToolCall("answer", {"text": self.expected(task)})]

    def expected(self, task: Task) -> str:
        answer = task.data["answer"]
        return str(answer[0] if isinstance(answer, list) else answer)


class Bm25Index:
    """Ranks passages for a query."""

    def __init__(self, passages: Sequence[str]) -> None:
        self.passages = list(dict.fromkeys(passages))
        self._bm25 = optional("bm25s", "search").BM25()
        if self.passages:
            self._bm25.index([_words(passage) for passage in self.passages], show_progress=False)

    def best(self, query: str, count: int) -> list[str]:
        """Return up to `count` passages that share a word with the query, the best first."""
        words = _words(query)
        if not words:
            return []
        scores = self._bm25.get_scores(words)
        ranking = (-scores).argsort(kind="stable")
        return [self.passages[index] for index in ranking[:count] if scores[index] > 0]


@functools.cache
def _corpus(path: str) -> Bm25Index:
    return Bm25Index([passage for row in read_tasks(path, [CONTEXT], {}) for passage in _passages(row.data)])


def _passages(row: Mapping[str, Any]) -> list[str]:
    context = row["context"]
    if isinstance(context, str):
        return [f"{row['title']}: {context}" if row.get("title") else context]
    texts = passages.passages_in(context)
    if texts is None:
        raise InputError(f"The context {context!r:.80} cannot be read. {_GIVE_PASSAGES}", "tasks")
    return texts


def _title(fact: Any) -> str:
    """Return the title of a supporting fact: a title, a title with a sentence's number, or an object."""
    if isinstance(fact, Mapping):
        return str(fact.get("title", ""))
    return fact if isinstance(fact, str) else fact[0]


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def _draw(rng: random.Random) -> dict[str, Any]:
    """Draw a question of two hops, in HotpotQA's layout."""
    books = rng.sample(BOOKS, BOOKS_PER_TASK)
    writers = rng.sample(NAMES, BOOKS_PER_TASK)
    cities = rng.sample(CITIES, BOOKS_PER_TASK)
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
