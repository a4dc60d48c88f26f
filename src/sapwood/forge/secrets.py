"""Which files of a repository may hold a secret. A task folder gets shared, and a solver reads all of it."""

import re
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

_NAME = re.compile(
    r"\.(env|key|p12|pfx|jks|keystore|kdbx|ppk)$|^id_(rsa|dsa|ecdsa|ed25519)|^tokens?(\.json)?$"
    r"|(^|[-_./])(secrets?|credentials?|passwords?|api[-_]?keys?)($|[-_./])",
    re.I,
)
_KEY = re.compile(
    rb"PRIVATE KEY( BLOCK)?-----[^\0]{0,200}?[A-Za-z0-9+/]{40}"
    rb"|\b(AKIA[0-9A-Z]{16}\b|(gh[pousr]|hf|sk_live)_[A-Za-z0-9]{24}|(sk|xox[bp])-[\w-]{0,40}[A-Za-z0-9]{24})"
)
# Other sources that git ignores are mostly generated, and the package needs them.
_SETTINGS = re.compile(r"setting|conf|local|env|secret|cred|key|token|passw", re.I)


class Secret(ValueError):
    """A file is left out."""


def refuse_key(data: bytes) -> bytes:
    if _KEY.search(data):
        raise Secret("it seems to hold a key")
    return data


class Screen:
    def __init__(self, root: Path) -> None:
        self._root, self._rules = root, dict[PurePosixPath, list[str]]()

    def refuse_name(self, name: str, place: str) -> None:
        """Only folders inside a package count: its own may be called `lib`, or `secrets`."""
        path, inner = PurePosixPath(name), place.partition("/")[2] or place
        if path.suffix == ".py":
            if _SETTINGS.search(path.stem) and self._is_ignored(path):
                raise Secret("git ignores it, and it may hold secrets")
        elif _NAME.search(inner) or _NAME.search(path.name):
            raise Secret("it is named like a secret")
        elif any(map(self._is_ignored, [path, *path.parents[: inner.count("/")]])):
            raise Secret("git ignores it")

    def _is_ignored(self, path: PurePosixPath) -> bool:
        """Without asking git, which may run commands that the repository names."""
        ignored = False
        for folder in reversed(path.parents):
            for rule in self._rules_in(folder):
                pattern = rule.removeprefix("!").rstrip("/").removeprefix("**/")
                subject = str(path.relative_to(folder)) if "/" in pattern else path.name
                if fnmatchcase(subject, pattern.lstrip("/")):
                    ignored = rule[0] != "!"
        return ignored

    def _rules_in(self, folder: PurePosixPath) -> list[str]:
        if folder not in self._rules:
            file = self._root / folder / ".gitignore"
            lines = file.read_text("utf-8-sig", "replace").splitlines() if file.is_file() else []
            self._rules[folder] = [rule for line in lines if (rule := line.strip()) and rule[0] != "#"]
        return self._rules[folder]
