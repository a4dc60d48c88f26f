"""One call of a patch's tool, within the sandbox.

It is sent as text to whatever Python the sandbox has, so it uses the standard library alone, and of that
only what is quick to import.
"""

import base64
import contextlib
import io
import json
import opcode
import sqlite3
import sys
import zlib
from types import FunctionType


class Self:
    """What a `World` offers its tools."""

    def __init__(self, image: bytes) -> None:
        self.db = sqlite3.connect(":memory:")
        self.db.deserialize(image)
        self.db.execute("PRAGMA foreign_keys = ON")
        self.db.row_factory = sqlite3.Row

    def rows(self, sql: str, *parameters: object) -> list[dict[str, object]]:
        return [dict(row) for row in self.db.execute(sql, parameters)]

    def row(self, sql: str, *parameters: object, otherwise: str) -> dict[str, object]:
        if not (rows := self.rows(sql, *parameters)):
            raise ValueError(otherwise)
        return rows[0]


def is_refusal(error: Exception, arguments: dict[str, object]) -> bool:
    """A `raise` of the tool's own, an error that quotes an argument, or one that a constraint gave."""
    if not isinstance(error, ValueError) and not isinstance(error, LookupError):
        return type(error) in (OverflowError, sqlite3.IntegrityError)
    entry = error.__traceback__
    while entry and entry.tb_next:
        entry = entry.tb_next
    assert entry
    code = entry.tb_frame.f_code
    is_raise = opcode.opname[code.co_code[entry.tb_lasti]] == "RAISE_VARARGS"
    is_on_purpose = is_raise and not code.co_filename.startswith(sys.base_prefix)
    return is_on_purpose or any(repr(value) in str(error) for value in arguments.values())


def main(request: str) -> None:
    code, name, arguments, packed = json.loads(request)
    names: dict[str, object] = {}
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            exec(code, names)
            methods = {key: value for key, value in names.items() if isinstance(value, FunctionType)}
            world = type("World", (Self,), methods)(zlib.decompress(base64.b64decode(packed)))
            result = getattr(world, name)(**arguments)
            world.db.commit()
        reply = ["ok", result, base64.b64encode(zlib.compress(world.db.serialize())).decode()]
    except Exception as error:
        if is_refusal(error, arguments):
            reply = ["invalid", "Refused: " * isinstance(error, sqlite3.Error) + str(error), ""]
        else:
            reply = ["tool_error", f"{type(error).__name__}: {error}", ""]
    print(json.dumps(reply, default=lambda value: dict(value) if type(value) is sqlite3.Row else str(value)))
