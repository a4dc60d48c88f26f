"""Ways to plant a fault in a world's templates or rows."""

import sqlite3
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from sapwood import Template, World


def changed(world: type[World], name: str, **fields: Any) -> list[Template]:
    """Return the world's templates, with other fields in one of them."""
    templates = {template.name: template for template in world.templates}
    templates[name] = replace(templates[name], **fields)
    return list(templates.values())


def edited(world: type[World], name: str, field: str, old: str, new: str) -> list[Template]:
    """Return the world's templates, with a piece of one field's text replaced."""
    text = getattr({template.name: template for template in world.templates}[name], field)
    if old not in text:
        raise ValueError(f"In template {name}, `{field}` has no {old!r}.")
    return changed(world, name, **{field: text.replace(old, new)})


def populated(world: type[World], sql: str) -> Callable[[World, sqlite3.Connection], None]:
    """Return a `populate` that runs one more statement after the world's own."""

    def populate(self: World, db: sqlite3.Connection) -> None:
        world.populate(self, db)
        db.execute(sql)

    return populate
