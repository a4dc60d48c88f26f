"""Reading a repository into a clean workspace: its packages, and nothing that could hold an answer."""

import ast
import functools
import os
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib.util import decode_source
from pathlib import Path, PurePosixPath

from sapwood.core.errors import InputError
from sapwood.forge.secrets import SecretFilter, refuse_key

MAX_FILES = 50_000
MAX_SOURCE_BYTES = 1 << 20
MAX_WORKSPACE_BYTES = 32 << 20
SHOWN_OMISSIONS = 3

_SKIPPED_FOLDERS = {"__pycache__", "node_modules", "site-packages"}
_BUILD_FOLDERS = {"build", "dist"}
_NON_PACKAGE_FOLDERS = {"doc", "docs", "example", "examples", "bench", "benchmarks", "scripts", "testing"}
_TOOLING_FILES = {"setup.py", "noxfile.py", "versioneer.py", "manage.py"}
_VENDORED_FOLDERS = {"vendor", "_vendor", "vendored", "_vendored", "third_party", "extern"}
_TEST = re.compile(r"(^|/)(_?tests?/|(test_[^/]*|[^/]*_test|tests?|conftest)\.py$)")
# Bytecode, build products, backups and archives, any of which could show a function's body.
_DERIVED = re.compile(
    r"(\.(py[cod]|so|dll|dylib|o|c|cpp|orig|rej|bak|old|swp|patch|diff|whl|egg|zip|tar|t?gz)|~)$"
)
_LICENCE = re.compile(r"(licen[cs]e|copying|notice)[^/]*$", re.I)
# The declaration of an encoding (PEP 263), in one of the first two lines.
_CODING = re.compile(r"\A((?:.*\n)??[ \t\f]*#.*?coding[:=][ \t]*)[-\w.]+")


@dataclass(frozen=True, eq=False)
class Module:
    """A parsed source file."""

    path: str
    text: str
    tree: ast.Module

    @property
    def name(self) -> str:
        return self.path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")

    @functools.cached_property
    def lines(self) -> list[str]:
        # `splitlines` also splits at form feeds, so its line numbers would differ from the parser's.
        return [f"{line}\n" for line in self.text.removesuffix("\n").split("\n")]


@dataclass
class Repository:
    """What was read from a repository."""

    files: dict[str, bytes] = field(default_factory=dict)  # the workspace, with sources as UTF-8 and LF
    modules: list[Module] = field(default_factory=list)  # the sources that tasks are made from
    outside: list[Module] = field(default_factory=list)  # tests and scripts, which are only read for calls
    manuals: list[str] = field(default_factory=list)
    unread: dict[str, str] = field(default_factory=dict)  # the files that were left out, and why
    size: int = 0  # of the workspace, in bytes

    @property
    def tests(self) -> list[Module]:
        return [module for module in self.outside if _TEST.search(module.path)]

    @property
    def omissions(self) -> str:
        """Sentences for an error message that name the first few files that were left out."""
        first_few = list(self.unread.items())[:SHOWN_OMISSIONS]
        return "".join(f" Left out {name}: {reason}." for name, reason in first_few)

    def add_file(self, name: str, path: Path, check: Callable[[bytes], bytes] = bytes) -> None:
        """Copy a file into the workspace. `check` returns its content, or raises to leave it out."""
        self._reserve(path.stat().st_size)
        self.files[name] = check(path.read_bytes())

    def add_source(self, module: Module) -> None:
        """Copy a module into the workspace, and make tasks from it if it is the repository's own."""
        data = module.text.encode()
        self._reserve(len(data))
        self.files[module.path] = data

        parts = module.name.split(".")
        is_importable = all(part.isidentifier() for part in parts)
        is_vendored = not _VENDORED_FOLDERS.isdisjoint(parts)
        # A task's folder is named after its module, and `__shared__` lies beside it.
        is_reserved = "__main__" in parts or module.name.startswith("__")
        if is_importable and not is_vendored and not is_reserved:
            self.modules.append(module)

    def _reserve(self, size: int) -> None:
        self.size += size
        if self.size > MAX_WORKSPACE_BYTES:
            raise InputError(
                f"The packages and their dependencies hold over {MAX_WORKSPACE_BYTES >> 20} MB. "
                "Forge a copy without their large files, or one package of them."
            )


def read_repository(root: Path, dependencies: Path | None = None) -> Repository:
    """Read the files under `root`, and add the packages in `dependencies` to the workspace."""
    repository = Repository()
    paths = dict(_walk(root, repository.unread))
    destinations = _workspace_paths(root, list(paths))
    secret_filter = SecretFilter(root)
    for name, path in paths.items():
        try:
            if name in destinations or _LICENCE.match(name):
                secret_filter.refuse_name(name, destinations.get(name, name))
            _read_file(repository, name, path, destinations.get(name))
        except OSError as error:
            repository.unread[name] = error.strerror or ""
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            repository.unread[name] = str(error)
    if not repository.modules:
        raise InputError(
            f"{root} holds no Python module that can be read.{repository.omissions} "
            "Give the folder that holds the package, or its src/."
        )
    if dependencies:
        try:
            _add_dependencies(repository, dependencies)
        except OSError as error:
            raise InputError(f"dependencies: {error}. Let it be read, or give another folder.") from None
    return repository


def parse(text: str) -> ast.Module:
    """Parse source without printing its syntax warnings."""
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(text)


def _add_dependencies(repository: Repository, folder: Path) -> None:
    if not folder.is_dir():
        raise InputError(f"dependencies: {folder} is not a folder. Fill one with `pip install --target`.")
    # pip may have installed the repository's own package there too.
    own_packages = {_top_level(name) for name in repository.files}
    for name, path in _walk(folder, repository.unread):
        if _top_level(name) not in own_packages and not _TEST.search(name):
            repository.add_file(name, path)
    # Some packages read their version from here when they are imported.
    for path in folder.glob("*.dist-info/METADATA"):
        if path.is_file() and not path.is_symlink():
            repository.add_file(f"{path.parent.name}/{path.name}", path)


def _read_file(repository: Repository, name: str, path: Path, destination: str | None) -> None:
    """Add one file. `destination` is its path in the workspace, if it belongs to a package."""
    if name.endswith(".py"):
        module = _read_module(destination or name, path)
        if destination:
            repository.add_source(module)
        else:
            repository.outside.append(module)
    elif destination or _LICENCE.match(name):
        repository.add_file(destination or name, path, refuse_key)
    elif name.endswith((".rst", ".md")) and path.stat().st_size <= MAX_SOURCE_BYTES:
        text = refuse_key(path.read_bytes()).decode(errors="replace")
        repository.manuals.append(text.replace("\r\n", "\n"))


def _read_module(name: str, path: Path) -> Module:
    if path.stat().st_size > MAX_SOURCE_BYTES:
        raise ValueError(f"it has over {MAX_SOURCE_BYTES:,} bytes")
    text = decode_source(refuse_key(path.read_bytes()))
    text = _CODING.sub(r"\1utf-8", text)  # the workspace holds it as UTF-8, whatever it was
    text = text.removesuffix("\n") + "\n"
    return Module(name, text, parse(text))


def _walk(root: Path, unread: dict[str, str]) -> Iterator[tuple[str, Path]]:
    """Yield each plain file with its relative name. Links, which could lead outside, go into `unread`."""
    if not root.is_dir():
        raise InputError(f"{root} is not a folder. Give the folder that holds the code, unpacked.")
    count = 0
    for folder, subfolders, files in os.walk(root):
        here = Path(folder)
        if "pyvenv.cfg" in files and here != root:  # a virtual environment
            subfolders.clear()
            continue
        is_project_root = here == root and "__init__.py" not in files
        subfolders[:] = sorted(name for name in subfolders if not _is_skipped(name, is_project_root))
        count += len(files)
        if count > MAX_FILES:
            raise InputError(f"{root} holds over {MAX_FILES:,} files. Give the package's own folder.")
        for entry in sorted(files + subfolders):
            if entry.startswith("."):
                continue
            path = here / entry
            name = path.relative_to(root).as_posix()
            if path.is_symlink():
                unread[name] = "it is a link"
            elif path.is_file() and name.isprintable():
                yield name, path


def _is_skipped(folder: str, is_in_project_root: bool) -> bool:
    # Inside a package, `build` is an ordinary name for a subpackage.
    if is_in_project_root and folder in _BUILD_FOLDERS:
        return True
    return folder in _SKIPPED_FOLDERS or folder.startswith(".") or folder.endswith(("-info", ".egg"))


def _workspace_paths(root: Path, names: list[str]) -> dict[str, str]:
    """Map each file of a package to its path in the workspace, whose top is where imports start."""
    names = [name for name in names if not _TEST.search(name) and not _DERIVED.search(name)]
    root_is_package = "__init__.py" in names and "setup.py" not in names and "pyproject.toml" not in names
    if root_is_package:
        package = root.resolve().name
        if not package.isidentifier():
            raise InputError(f"{root} is a package, but Python cannot import that name. Rename the folder.")
        return {name: f"{package}/{name}" for name in names}

    for prefix in ("src/", "lib/", ""):
        paths = {name: name.removeprefix(prefix) for name in names if name.startswith(prefix)}
        sources = [PurePosixPath(path) for path in paths.values() if path.endswith(".py")]
        top_levels = _top_levels_in_subfolder(sources) if prefix else _top_levels_in_root(sources)
        if top_levels:
            importable = {top for top in top_levels - {"__init__.py"} if _top_level(top).isidentifier()}
            return {name: path for name, path in paths.items() if path.partition("/")[0] in importable}
    return {}


def _top_levels_in_subfolder(sources: list[PurePosixPath]) -> set[str]:
    """Find the modules and packages in `src/` or `lib/`, unless that folder is itself a package."""
    top_levels = {source.parts[0] for source in sources}
    return set() if "__init__.py" in top_levels else top_levels


def _top_levels_in_root(sources: list[PurePosixPath]) -> set[str]:
    """Find the modules and regular packages of a project's root, or without any, its namespace packages."""
    sources = [source for source in sources if source.parts[0] not in _NON_PACKAGE_FOLDERS | _TOOLING_FILES]
    regular = [source for source in sources if len(source.parts) == 1 or source.parts[1] == "__init__.py"]
    return {source.parts[0] for source in regular or sources}


def _top_level(path: str) -> str:
    return path.partition("/")[0].removesuffix(".py")
