"""Questions that are answered by SQL, as Spider and BIRD give them."""

import re

from sapwood.envs.files.columns import ColumnValues, TaskTable
from sapwood.envs.layouts.prompts import with_evidence

_QUESTIONS = ("question", "instruction", "utterance", "sql_prompt", "nl", "prompt", "query", "text", "input")
_QUERIES = ("query", "sql", "gold_sql", "sql_query", "gold_query", "answer", "gold", "ground_truth", "output")
_STATEMENT = re.compile(r"(?:\s|\(|--.*\n)*(?:select|with|values)\b", re.I)


def sql_layout(table: TaskTable) -> dict[str, ColumnValues]:
    """`query` is the SQL in one file and the question in the next, so the values decide."""
    found = {}
    queries = table.chosen("query") or next(filter(_holds_sql, table.each(_QUERIES)), None)
    if queries:
        found["query"] = queries
    questions = table.find("question", (name for name in _QUESTIONS if not queries or name != queries.name))
    if questions:
        found["question"] = with_evidence(table, questions)
    if database := table.find("db_id", ("db_id", "db", "db_name", "database", "database_id")):
        found["db_id"] = database
    return found


def _holds_sql(column: ColumnValues) -> bool:
    return column.mostly(lambda value: isinstance(value, str) and _STATEMENT.match(value))
