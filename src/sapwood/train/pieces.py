"""A replaceable piece of an algorithm: a function that is handed whatever its parameters name."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from pydantic import TypeAdapter

from sapwood.config.base import is_user_code
from sapwood.core.errors import InputError, RunError, SapwoodError, suggest
from sapwood.core.user_code import (
    describe_error,
    import_named,
    named_digest,
    named_parameters,
    requested_names,
    user_error,
)


class Piece:
    """One that keeps state is a dataclass with `__call__`. Its fields go into every checkpoint."""

    def __init__(
        self, key: str, name: str, builtin: Mapping[str, Callable[..., Any]], offered: Collection[str]
    ) -> None:
        self.key, self.name = key, name
        self.function = self._find(builtin)
        self.digest = named_digest(name) if is_user_code(name) else name
        parameters = list(named_parameters(self.function).values())
        if not parameters or parameters[0].kind is inspect.Parameter.KEYWORD_ONLY:
            raise InputError(f"{key}: {name} takes nothing to work on. See docs/own-method.md.", "algorithm")
        self.reads = requested_names(parameters[1:], offered, f"{key}: {name}", "algorithm")

    def __call__(self, subject: Any, offered: Mapping[str, Any]) -> Any:
        return self.function(subject, **{name: offered[name] for name in self.reads})

    @contextlib.contextmanager
    def blamed(self, *ours: type[Exception]) -> Iterator[None]:
        """A fault in a user's piece gets a message that names it. One in ours keeps its traceback."""
        try:
            yield
        except Exception as error:
            if isinstance(error, (SapwoodError, *ours)) or not is_user_code(self.name):
                raise
            raise self.fault(f"raised {describe_error(error)}. Mend it, and pass --resume") from error

    def fault(self, problem: str) -> RunError:
        return RunError(f"{self.key}: {self.name} {problem}.", "algorithm")

    def state(self) -> Any:
        if not dataclasses.is_dataclass(self.function):
            return None
        with self.blamed():
            return TypeAdapter(type(self.function)).dump_python(self.function, mode="json")

    def restore(self, state: Any) -> None:
        if state is not None and dataclasses.is_dataclass(self.function):
            with self.blamed():
                self.function = TypeAdapter(type(self.function)).validate_python(state)

    def _find(self, builtin: Mapping[str, Callable[..., Any]]) -> Any:
        key, name = self.key, self.name
        if not is_user_code(name) and name not in builtin:
            raise InputError(
                f"{key}: there is no {name}. {suggest(name, builtin)} Name your own as file.py:name.",
                "algorithm",
            )
        found = builtin.get(name) or import_named(name)
        if isinstance(found, type):
            if not dataclasses.is_dataclass(found):
                raise InputError(f"{key}: make {name} a dataclass, so that checkpoints can hold its state.")
            try:
                TypeAdapter(found).dump_python(found := found(), mode="json")
            except Exception as error:
                raise user_error(
                    f"{key}: {name} needs plain fields with defaults", error, "algorithm"
                ) from error
        if not callable(found):
            raise InputError(f"{key}: {name} is {found!r:.60}. Name a function.", "algorithm")
        return found
