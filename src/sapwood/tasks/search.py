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
_GIVE_PASSAGES = "Give a list of texts, or of objects with a title and a text."


def _find_passages(table: TaskTable) -> dict[str, ColumnValues]:
    column = table.find("context", ("context", "passages", "text", "contents", *passages.NAMES, "content"))
    if column is None:
        return {}
    for place, value in zip(table.places, column.values, strict=True):
        if value is not None and passages.passages_in(value) is None and "context" in table.required:
            raise table.refusal(f"{place} has the {column.name} {value!r:.60}. {_GIVE_PASSAGES}")
    found = {"context": column.mapped(passages.out_of_cell)}
    if column.mostly(lambda value: isinstance(value, str)) and (title := table.column("title")):
        found["title"] = title
    return found


CONTEXT = LayoutColumn("context", ("passages", "text", "contents"), layout=_find_passages)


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
            replace(QUESTION, identifies=bool(corpus), layout=QuestionLayout(shows_passages=False)),
            ANSWER,
            context,
            Column("supporting_facts", required=False),
        )

    def reset(self, task: Task, seed: int) -> Opening:
        self.index = self.corpus or Index(_passages(task.data))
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
        return generate_tasks(_draw, 2000)

    def examples(self) -> list[Task]:
        return [] if self.corpus else [Task("example", _draw(random.Random("example")))]

    def reference(self, task: Task) -> list[ToolCall]:
        facts = task.data.get("supporting_facts", [])
        if isinstance(facts, Mapping):
            titles = facts["title"]
        else:
            titles = [_title(fact) for fact in facts] if isinstance(facts, list) else []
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
    context = row["context"]
    if isinstance(context, str):
        return [f"{row['title']}: {context}" if row.get("title") else context]
    if (found := passages.passages_in(context)) is None:
        raise InputError(f"The context {context!r:.80} cannot be read. {_GIVE_PASSAGES}", "tasks")
    return found


def _title(fact: Any) -> str:
    """Of a supporting fact, which is a title, a title and a sentence's number, or an object."""
    if isinstance(fact, Mapping):
        return str(fact.get("title", ""))
    return fact if isinstance(fact, str) else fact[0]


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
