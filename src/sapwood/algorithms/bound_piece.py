"""One piece of a method, bound to a recipe's settings.

A piece is called with one positional argument, such as the groups. Its other parameters are filled by name,
and a later row of this table wins over an earlier one:

    a key of `[algorithm]`   the loop's keys, and `BARE_OPTIONS`, such as `gamma`
    `options`                the piece's own keys, if the parameter is annotated with a class of `Options`
    its `data`, its `extras` what `@piece` declares: files to load, and models to load
    what the loop offers     `_OFFERED`, and the estimates of a critic

A new method declares its own keys as `Options`, and asks by bare name for those that exist already.
"""

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from sapwood.algorithms.extras import Estimator, Models
from sapwood.algorithms.recipe_function import RecipeFunction
from sapwood.config.algorithm_table import BARE_KEYS
from sapwood.config.algorithms import AlgorithmSettings
from sapwood.config.base import is_user_code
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
from sapwood.core.errors import InputError, SapwoodError
from sapwood.core.user_code import user_error

_OFFERED: Mapping[PieceKind, Collection[str]] = {
    "plan": (),
    "credit": ("channel_weights", "metrics"),
    "loss": ("reference",),
    "auxiliary": ("rng",),
}
# Built-in critics that any advantage estimator gets by naming them. The list is closed, as `BARE_OPTIONS` is.
_BARE_EXTRAS = ("values", "progress")

Pieces = Mapping[PieceKind, "BoundPiece"]


class BoundPiece(RecipeFunction):
    """A plan, an advantage estimator, a loss or an auxiliary objective, as the recipe names it."""

    def __init__(self, kind: PieceKind, name: str, settings: AlgorithmSettings) -> None:
        function = find_piece(kind, name)
        declaration = declaration_of(function)
        self.kind = kind
        self.is_declared = declaration is not None  # if not, nothing is known about what it gives
        self._declaration = declaration or Declaration(kind, name)

        extras = _bare_extras() if kind == "credit" else {}
        extras |= self._declaration.extras
        offered = {*_OFFERED[kind], *extras, *self._declaration.data}
        super().__init__(f"algorithm.{kind}", name, function, _names_for(function, offered))

        self._keys = dict(settings)
        self._options: dict[type[Options] | None, Options] = {}
        for cls in option_classes(function):
            values = {key: value for key, value in settings if key in cls.model_fields}
            self._options[cls] = cls.model_validate(values)

        # Each of these is by the name of the parameter that gets it.
        self.data: dict[str, Any] = {}
        self.critics: dict[str, type[Estimator]] = {}
        self._model_loaders: dict[str, RecipeFunction] = {}
        self._models: dict[str, Any] = {}
        for parameter, extra in extras.items():
            if parameter in self.parameters:
                self._add_extra(parameter, extra)
        self._checks = [self._helper(check, ("pieces", "envs")) for check in self._declaration.checks]
        self._data_loaders = {
            parameter: self._helper(loader, ("pieces", "envs"))
            for parameter, loader in self._declaration.data.items()
        }

    def __str__(self) -> str:
        return f"{self.key}={self.name}"

    def __call__(self, subject: Any, offered: Mapping[str, Any] | None = None) -> Any:
        values = {**self._settings_for(self), **self.data, **self._models, **(offered or {})}
        return super().__call__(subject, values)

    @property
    def needs(self) -> Needs:
        needs = self._declaration.needs
        if isinstance(needs, Needs):
            return needs
        # A lambda has no annotation, and gets the piece's own options.
        own_options = next(iter(self._options.values()), None)
        with self._refusing_errors():
            declared = needs(self._options.get(annotated_options(needs), own_options))
        if not isinstance(declared, Needs):
            raise InputError(f"{self} gives {declared!r:.60} as its needs. Return Needs(...).", "algorithm")
        return declared

    @property
    def keys_read(self) -> set[str]:
        """The keys of `[algorithm]` that reach this piece."""
        functions = [self, *self._checks, *self._data_loaders.values(), *self._model_loaders.values()]
        by_name = {parameter for function in functions for parameter in function.parameters}
        return by_name.union(*(type(options).model_fields for options in self._options.values()))

    def check_recipe(self, recipe: Recipe, pieces: Pieces) -> None:
        """Run those of the piece's own checks that need no environment."""
        for check in self._checks:
            if "envs" not in check.parameters:
                self._call_helper(check, recipe, pieces=pieces)

    def check_envs(self, recipe: Recipe, pieces: Pieces, envs: Mapping[str, Env]) -> None:
        for check in self._checks:
            if "envs" in check.parameters:
                self._call_helper(check, recipe, pieces=pieces, envs=envs)

    def load_data(self, recipe: Recipe, pieces: Pieces, envs: Mapping[str, Env]) -> None:
        for parameter, loader in self._data_loaders.items():
            self.data[parameter] = self._call_helper(loader, recipe, pieces=pieces, envs=envs)

    def open_extras(self, models: Models) -> None:
        for parameter, loader in self._model_loaders.items():
            self._models[parameter] = self._call_helper(loader, models)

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
            self._model_loaders[parameter] = self._helper(extra)
        elif self.kind != "credit":
            raise InputError(f"{self} has an Estimator, which only algorithm.credit can use.", "algorithm")
        elif inspect.isabstract(extra):
            raise InputError(
                f"{self}: the Estimator {extra.__name__} has no method fit. Define it.", "algorithm"
            )
        else:
            self.critics[parameter] = extra

    def _helper(self, function: Function, offered: Collection[str] = ()) -> RecipeFunction:
        """Wrap one of the piece's checks or loaders, so that its errors name the piece."""
        return RecipeFunction(self.key, self.name, function, _names_for(function, offered))

    def _call_helper(self, helper: RecipeFunction, subject: Any, **offered: Any) -> Any:
        with self._refusing_errors():
            return helper(subject, self._settings_for(helper) | offered)

    @contextlib.contextmanager
    def _refusing_errors(self) -> Iterator[None]:
        """Before the first step there is nothing to resume, so an error in a user's code refuses the run."""
        try:
            yield
        except Exception as error:
            if isinstance(error, SapwoodError) or not is_user_code(self.name):
                raise
            raise user_error(f"{self} cannot start", error, "algorithm") from error

    def _settings_for(self, called: RecipeFunction) -> dict[str, Any]:
        return self._keys | {"options": self._options.get(annotated_options(called.function))}


def _names_for(function: Function, offered: Collection[str]) -> set[str]:
    """Return the names that a function may ask for. A plain parameter called `options` is left alone."""
    names = {*BARE_KEYS, *offered}
    if annotated_options(function):
        names.add("options")
    return names


def _bare_extras() -> dict[str, Function]:
    extras: dict[str, Function] = {}
    for function in builtin().pieces["credit"].values():
        declaration = declaration_of(function)
        if declaration:
            extras |= declaration.extras
    return {name: extras[name] for name in _BARE_EXTRAS}
