"""A function that a recipe names, called with one positional argument and with keywords filled by name."""

import contextlib
import dataclasses
import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Self, TypeVar

from pydantic import TypeAdapter

from sapwood.config.base import is_user_code
from sapwood.config.pieces import Function
from sapwood.config.registry import find_function
from sapwood.core.errors import InputError, RunError, SapwoodError
from sapwood.core.user_code import describe_error, named_digest, named_parameters, requested_names, user_error

T = TypeVar("T")


class RecipeFunction:
    """The function that the recipe's `key` calls `name`, which may ask for any of the `offered` names.

    One that keeps state is a dataclass with `__call__`. Its fields go into every checkpoint.
    """

    def __init__(self, key: str, name: str, function: Function, offered: Collection[str] = ()) -> None:
        self.key = key
        self.name = name
        self.function = self._instantiate(function) if isinstance(function, type) else function
        self.digest = named_digest(name) if is_user_code(name) else name
        parameters = list(named_parameters(self.function).values())
        if not parameters or parameters[0].kind is inspect.Parameter.KEYWORD_ONLY:
            raise InputError(f"{key}: {name} takes nothing to work on. See docs/own-method.md.", "algorithm")
        for parameter in parameters[1:]:
            if (
                parameter.name == "options"
                and "options" not in offered
                and parameter.default is parameter.empty
            ):
                raise InputError(
                    f"{key}: {name} takes options. Annotate that parameter with a subclass of "
                    "sapwood.algorithms.Options, which is defined at the top level of a module.",
                    "algorithm",
                )
        self.parameters = requested_names(parameters[1:], offered, f"{key}: {name}", "algorithm")

    @classmethod
    def find(cls, key: str, name: str, builtin: Mapping[str, Function]) -> Self:
        """Find one of the `builtin` functions, or a user's as `file.py:name`."""
        return cls(key, name, find_function(key, name, builtin))

    def __call__(self, subject: Any, offered: Mapping[str, Any] | None = None) -> Any:
        arguments = {name: (offered or {})[name] for name in self.parameters}
        return self.function(subject, **arguments)

    @contextlib.contextmanager
    def attribute_errors(self, *expected: type[Exception]) -> Iterator[None]:
        """Turn an exception in a user's code into an error that names the function. Ours pass unchanged."""
        try:
            yield
        except Exception as error:
            if isinstance(error, (SapwoodError, *expected)) or not is_user_code(self.name):
                raise
            raise self.fault(f"raised {describe_error(error)}. Fix it, and pass --resume") from error

    def fault(self, problem: str) -> RunError:
        return RunError(f"{self.key}: {self.name} {problem}.", "algorithm")

    def as_list(self, result: Any, kind: type[T]) -> list[T]:
        """Return what the function returned or yielded, and refuse anything that is not of `kind`."""
        entries = list(result) if isinstance(result, Iterable) else [result]
        for entry in entries:
            if not isinstance(entry, kind):
                raise self.fault(f"gave {entry!r:.60}. Return or yield {kind.__name__} objects")
        return entries

    def state(self) -> Any:
        """Return its fields as plain values, or None if it keeps no state."""
        if not dataclasses.is_dataclass(self.function):
            return None
        with self.attribute_errors():
            return TypeAdapter(type(self.function)).dump_python(self.function, mode="json")

    def restore(self, state: Any) -> None:
        if state is not None and dataclasses.is_dataclass(self.function):
            with self.attribute_errors():
                self.function = TypeAdapter(type(self.function)).validate_python(state)

    def _instantiate(self, cls: type) -> Function:
        if not dataclasses.is_dataclass(cls):
            raise InputError(
                f"{self.key}: make {self.name} a dataclass, so that checkpoints can hold its state."
            )
        try:
            instance: Any = cls()
            TypeAdapter(cls).dump_python(instance, mode="json")  # fail now, and not at the first checkpoint
        except Exception as error:
            problem = f"{self.key}: {self.name} needs plain fields with defaults"
            raise user_error(problem, error, "algorithm") from error
        if not callable(instance):
            raise InputError(f"{self.key}: {self.name} is {instance!r:.60}. Name a function.", "algorithm")
        return instance
