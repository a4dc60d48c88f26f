"""`env.patches`: changes to a world, as data. docs/echoverse.md explains each key."""

from typing import Annotated, Any

from pydantic import Field

from sapwood.config.base import Count, Settings

Text = Annotated[str, Field(max_length=100_000)]


class TemplatePatch(Settings):
    """Fields of a `Template`. Those that are left out stay as they are, if the world has the name."""

    name: Text
    rows: Text | None = None
    request: Text | None = None
    solution: tuple[Text, ...] | None = None
    setup: Text | None = None
    required: Text | None = None
    allowed: Text | None = None
    ignored: tuple[Text, ...] | None = None
    answer: Text | None = None
    forbidden: Text | None = None
    most: Count | None = None
    example: bool | None = None


class NewClaim(Settings):
    says: Text
    setup: Text = ""
    actions: tuple[Text, ...] = ()
    refused: Text = ""
    holds: Text = ""
    never: Text = ""
    shows: Text = ""
    hides: Text = ""


class Patch(Settings):
    instructions: Text = ""
    sql: Text = ""
    code: Text = ""
    enforce: tuple[Text, ...] = ()
    templates: tuple[TemplatePatch, ...] = ()
    claims: tuple[NewClaim, ...] = ()

    def written(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)
