"""`env.patches`, which holds changes to a world as data. See docs/worlds.md."""

from typing import Annotated, Any

from pydantic import Field

from sapwood.config.base import Count, Settings

Text = Annotated[str, Field(max_length=100_000)]


class TemplatePatch(Settings):
    """New values for the fields of a `Template`. An existing template keeps those that are left out."""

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
    """The fields of a `Claim` that a patch adds."""

    says: Text
    setup: Text = ""
    actions: tuple[Text, ...] = ()
    refused: Text = ""
    holds: Text = ""
    never: Text = ""
    shows: Text = ""
    hides: Text = ""


class Patch(Settings):
    """One change to a world's database, tools, templates or claims."""

    instructions: Text = Field(default="", description="Instructions that replace the world's.")
    sql: Text = Field(
        default="",
        description="Statements that are run on the initial state. Their `random()` is seeded, and reading "
        "the clock is refused.",
    )
    code: Text = Field(
        default="",
        description="Python functions, each of which adds or replaces a tool. They have `self.db`, "
        "`self.rows` and `self.row`, and none of the world's other methods. A name that begins with `_` is "
        "a helper. A parameter is an `int`, `float`, `str` or `bool`.",
    )
    enforce: tuple[Text, ...] = Field(
        default=(),
        description="Invariants to enforce, named by what they say. A call that would break one is refused.",
    )
    templates: tuple[TemplatePatch, ...] = Field(
        default=(),
        description="Changes to templates, each with a `name` and the fields that change. A new name adds a "
        "template.",
    )
    claims: tuple[NewClaim, ...] = Field(
        default=(), description="New claims. No claim can be changed or removed."
    )

    def written(self) -> dict[str, Any]:
        """The patch as a recipe file would have it, with only the keys that are set."""
        return self.model_dump(mode="json", exclude_defaults=True)
