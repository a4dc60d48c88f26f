"""The layout of questions that are answered by SQL, as Spider and BIRD give them."""

import re

from sapwood.envs.files.columns import ColumnValues, TaskTable
from sapwood.envs.layouts.prompts import with_evidence

_QUESTIONS = ("question", "instruction", "utterance", "sql_prompt", "nl", "prompt", "query", "text", "input")
_QUERIES = ("query", "sql", "gold_sql", "sql_query", "gold_query", "answer", "gold", "ground_truth", "output")
_STATEMENT = re.compile(r"(?:\s|\(|--.*\n)*(?:select|with|values)\b", re.I)


def sql_layout(table: TaskTable) -> dict[str, ColumnValues]:
    """The columns `query`, `question` and `db_id`, as far as the file has them."""
    columns = {}
    queries = _find_queries(table)
    if queries:
        columns["query"] = queries
    questions = table.find("question", (name for name in _QUESTIONS if not queries or name != queries.name))
    if questions:
        columns["question"] = with_evidence(table, questions)
    databases = table.find("db_id", ("db_id", "db", "db_name", "database", "database_id"))
    if databases:
        columns["db_id"] = databases
    return columns


def _find_queries(table: TaskTable) -> ColumnValues | None:
    """Find the column of reference queries."""
    # `query` is the SQL in one file and the question in the next, so the values decide.
    chosen = table.chosen("query")
    if chosen:
        return chosen
    for column in table.each(_QUERIES):
        if _holds_sql(column):
            return column
    return None


def _holds_sql(column: ColumnValues) -> bool:
    return column.mostly(lambda value: isinstance(value, str) and _STATEMENT.match(value))
