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


class ToolHost:
    """The `self` of a patch's tools, with what a `World` offers its own."""

    def __init__(self, image: bytes) -> None:
        self.db = sqlite3.connect(":memory:")
        self.db.deserialize(image)
        self.db.execute("PRAGMA foreign_keys = ON")
        self.db.row_factory = sqlite3.Row

    def rows(self, sql: str, *parameters: object) -> list[dict[str, object]]:
        return [dict(row) for row in self.db.execute(sql, parameters)]

    def row(self, sql: str, *parameters: object, otherwise: str) -> dict[str, object]:
        rows = self.rows(sql, *parameters)
        if not rows:
            raise ValueError(otherwise)
        return rows[0]


def is_refusal(error: Exception, arguments: dict[str, object]) -> bool:
    """Return whether the error refuses the call, or else is a bug of the tool.

    A refusal is a `raise` of the tool's own, an error that quotes an argument, or a broken constraint.
    """
    if not isinstance(error, ValueError) and not isinstance(error, LookupError):
        return type(error) in (OverflowError, sqlite3.IntegrityError)
    innermost = error.__traceback__
    while innermost and innermost.tb_next:
        innermost = innermost.tb_next
    assert innermost
    code = innermost.tb_frame.f_code
    is_raise = opcode.opname[code.co_code[innermost.tb_lasti]] == "RAISE_VARARGS"
    is_on_purpose = is_raise and not code.co_filename.startswith(sys.base_prefix)
    return is_on_purpose or any(repr(value) in str(error) for value in arguments.values())


def as_json_value(value: object) -> object:
    return dict(value) if isinstance(value, sqlite3.Row) else str(value)


def main(request: str) -> None:
    """Print a JSON list of the call's status, its result, and the packed state after it."""
    code, name, arguments, packed_state = json.loads(request)
    namespace: dict[str, object] = {}
    try:
        # Standard output carries the reply, so whatever the tool prints is dropped.
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            exec(code, namespace)
            methods = {key: value for key, value in namespace.items() if isinstance(value, FunctionType)}
            world_class = type("World", (ToolHost,), methods)
            world = world_class(zlib.decompress(base64.b64decode(packed_state)))
            result = getattr(world, name)(**arguments)
            world.db.commit()
        packed_state = base64.b64encode(zlib.compress(world.db.serialize())).decode()
        reply = ["ok", result, packed_state]
    except Exception as error:
        if not is_refusal(error, arguments):
            reply = ["tool_error", f"{type(error).__name__}: {error}", ""]
        elif isinstance(error, sqlite3.Error):
            reply = ["invalid", f"Refused: {error}", ""]
        else:
            reply = ["invalid", str(error), ""]
    print(json.dumps(reply, default=as_json_value))
