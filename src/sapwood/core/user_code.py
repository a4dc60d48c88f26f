"""Importing what a recipe names as `file.py:Name`, or `package.module:Name`."""

import importlib.util
import inspect
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from sapwood.core.digest import digest
from sapwood.core.errors import InputError, Part, SapwoodError, suggest

_MODULE = re.compile(r"\w+(\.\w+)*")
_NOT_THE_USERS = ("<", str(Path(__file__).parents[1]), *map(sysconfig.get_path, ("stdlib", "purelib")))


def import_named(spec: str) -> Any:
    module, name = _module_of(spec), spec.rpartition(":")[2]
    try:
        return getattr(module, name)  # a module may give its names on demand, as trl.rewards does
    except AttributeError:
        pass
    except Exception as error:
        raise user_error(f"{spec} could not be imported", error, "state") from error
    defined = vars(module).items()
    own = [key for key, value in defined if getattr(value, "__module__", None) == module.__name__]
    own += getattr(module, "__all__", ())
    mend = suggest(name, own) if own else "Define a subclass of sapwood.Env, or a reward function, there."
    raise InputError(f"{module.__file__} has no {name}. {mend}")


def named_digest(spec: str) -> str:
    """Of the file that defines it."""
    return source_digest(named_file(spec))


def named_file(spec: str) -> Path:
    return Path(str(_module_of(spec).__file__))


def _module_of(spec: str) -> ModuleType:
    file = spec.rpartition(":")[0]
    if (
        _MODULE.fullmatch(file)
        and not file.endswith(".py")
        and importlib.util.find_spec(file.partition(".")[0])
    ):
        try:
            return importlib.import_module(file)
        except Exception as error:
            raise user_error(f"{file} could not be imported", error, "state") from error
    path = Path(file).resolve()
    if not path.is_file() or path.suffix != ".py":
        raise InputError(f"{spec}: {file} is not a Python file. Check the path.")
    module_name = f"sapwood_env_{digest(str(path), path.read_bytes())}"
    if module_name not in sys.modules:
        found = importlib.util.spec_from_file_location(module_name, path)
        assert found and found.loader
        sys.modules[module_name] = importlib.util.module_from_spec(found)
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # so that it can import its neighbours
        try:
            found.loader.exec_module(sys.modules[module_name])
        except Exception as error:
            del sys.modules[module_name]
            raise user_error(f"{path} could not be imported", error, "state") from error
    return sys.modules[module_name]


def named_parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    parameters = _parameters(function)
    return {name: p for name, p in parameters.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}


def requested_names(
    parameters: Collection[inspect.Parameter], offered: Collection[str], owner: str, part: Part
) -> set[str]:
    """The offered names that a function takes. Any other parameter must have a default."""
    for parameter in parameters:
        if parameter.name not in offered and parameter.default is parameter.empty:
            mend = suggest(parameter.name, offered)
            raise InputError(f"{owner} takes {parameter.name}, which nothing gives it. {mend}", part)
    return {parameter.name for parameter in parameters if parameter.name in offered}


def takes_any_keyword(function: Callable[..., Any]) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in _parameters(function).values())


def _parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    """Of a class, those of `__init__`, which a `__new__` that takes anything would hide."""
    if isinstance(function, type) and inspect.isfunction(
        constructor := inspect.getattr_static(function, "__init__")
    ):
        return dict(list(inspect.signature(constructor).parameters.items())[1:])
    return inspect.signature(function).parameters


def source_digest(path: str | Path) -> str:
    return digest(Path(path).read_bytes().decode(errors="replace").splitlines())


def user_error(what: str, error: Exception, part: Part) -> InputError:
    if isinstance(error, InputError):
        return error
    return InputError(f"{what}: {describe_error(error)}.", part)


def is_user_file(file: str) -> bool:
    return not file.startswith(_NOT_THE_USERS)


def describe_error(error: BaseException) -> str:
    """With the innermost place in the user's own code, unless its message has one."""
    if isinstance(error, SapwoodError):
        return f"an error: {error}"
    frames = [] if isinstance(error, SyntaxError) else traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if is_user_file(frame.filename)]
    places = [f" ({Path(frame.filename).name}, line {frame.lineno})" for frame in theirs[-1:]]
    return "".join([f"{type(error).__name__}: {error}", *places])
