"""One piece of a method, bound to a recipe's settings."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from sapwood.algorithms.extras import Estimator, Models
from sapwood.algorithms.recipe_function import RecipeFunction
from sapwood.config.algorithm_table import PUBLIC_KEYS
from sapwood.config.algorithms import AlgorithmSettings
from sapwood.config.pieces import (
    Declaration,
    Function,
    Needs,
    Options,
    PieceKind,
    annotated_options,
    declaration_of,
    option_classes,
)
from sapwood.config.registry import builtin, find_piece
from sapwood.config.settings import Recipe
from sapwood.core.env import Env
from sapwood.core.errors import InputError

# What the loop offers to each kind of piece, beside the keys of `[algorithm]`.
_OFFERED: Mapping[PieceKind, Collection[str]] = {
    "plan": (),
    "credit": ("channel_weights", "metrics"),
    "loss": ("reference",),
    "auxiliary": ("rng",),
}
# Built-in extras that any advantage estimator gets by naming them. The list is closed, as `PUBLIC_KEYS` is.
_PUBLIC_EXTRAS = ("values", "progress")

Pieces = Mapping[PieceKind, "Piece"]


class BoundPiece:
    """A plan, an advantage estimator, a loss or an auxiliary objective, as the recipe names it."""

    def __init__(self, kind: PieceKind, name: str, settings: AlgorithmSettings) -> None:
        function = find_piece(kind, name)
        declaration = declaration_of(function)
        self.kind = kind
        self.name = name
        self.is_declared = declaration is not None  # if not, nothing is known about what it gives
        self._declaration = declaration or Declaration(kind, name)

        self._keys = dict(settings)
        self._options: dict[type[Options] | None, Options] = {}
        for cls in option_classes(function):
            self._options[cls] = cls.model_validate(
                {key: value for key, value in settings if key in cls.model_fields}
            )

        extras = _public_extras() if kind == "credit" else {}
        extras |= self._declaration.extras
        self.hook = self._hook(function, {*_OFFERED[kind], *extras, *self._declaration.data})
        self.data: dict[str, Any] = {}
        self.critics: dict[str, type[Estimator]] = {}
        self._openers: dict[str, RecipeFunction] = {}
        self._opened: dict[str, Any] = {}
        for parameter, extra in extras.items():
            if parameter in self.hook.parameters:
                self._add_extra(parameter, extra)

    def __str__(self) -> str:
        return f"{self.hook.key}={self.name}"

    def __call__(self, subject: Any, **offered: Any) -> Any:
        return self._call(self.hook, subject, {**self.data, **self._opened, **offered})

    @property
    def needs(self) -> Needs:
        needs = self._declaration.needs
        if isinstance(needs, Needs):
            return needs
        with self.hook.attribute_errors():
            return needs(self._options.get(annotated_options(needs)))

    @property
    def keys_read(self) -> set[str]:
        """The keys of `[algorithm]` that reach this piece."""
        return self.hook.parameters.union(*(type(options).model_fields for options in self._options.values()))

    def check(self, recipe: Recipe, pieces: Pieces, envs: Mapping[str, Env] | None = None) -> None:
        """Run the piece's own checks: those that ask for `envs` if they are given, and else the others."""
        for function in self._declaration.checks:
            check = self._hook(function, ("pieces", "envs"))
            if ("envs" in check.parameters) == (envs is not None):
                with check.attribute_errors():
                    self._call(check, recipe, {"pieces": pieces, "envs": envs})

    def load_data(self, recipe: Recipe, pieces: Pieces, envs: Mapping[str, Env]) -> None:
        for parameter, function in self._declaration.data.items():
            load = self._hook(function, ("pieces", "envs"))
            with load.attribute_errors():
                self.data[parameter] = self._call(load, recipe, {"pieces": pieces, "envs": envs})

    def open_extras(self, models: Models) -> None:
        for parameter, opener in self._openers.items():
            with opener.attribute_errors():
                self._opened[parameter] = self._call(opener, models, {})

    def alternatives(self, suits: Callable[[Needs], bool]) -> list[str]:
        """Return the built-in pieces of its kind whose needs suit a run, for an error's advice."""
        names = []
        for name, function in builtin().pieces[self.kind].items():
            declaration = declaration_of(function)
            if declaration and isinstance(declaration.needs, Needs) and suits(declaration.needs):
                names.append(name)
        return sorted(names)

    def _add_extra(self, parameter: str, extra: Function) -> None:
        if not (isinstance(extra, type) and issubclass(extra, Estimator)):
            self._openers[parameter] = self._hook(extra)
        elif self.kind == "credit":
            self.critics[parameter] = extra
        else:
            raise InputError(f"{self} has an Estimator, which only algorithm.credit can use.", "algorithm")

    def _hook(self, function: Function, offered: Collection[str] = ()) -> RecipeFunction:
        names = {*PUBLIC_KEYS, *offered}
        if annotated_options(function):
            names.add("options")
        return RecipeFunction(f"algorithm.{self.kind}", self.name, function, names)

    def _call(self, hook: RecipeFunction, subject: Any, offered: Mapping[str, Any]) -> Any:
        options = self._options.get(annotated_options(hook.function))
        return hook(subject, {**self._keys, "options": options, **offered})


def _public_extras() -> dict[str, Function]:
    extras: dict[str, Function] = {}
    for function in builtin().pieces["credit"].values():
        declaration = declaration_of(function)
        if declaration:
            extras |= declaration.extras
    return {name: extras[name] for name in _PUBLIC_EXTRAS}
