"""Which files of a repository may hold a secret. A task folder gets shared, and a solver reads all of it."""

import re
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

_SECRET_NAME = re.compile(
    r"\.(env|key|p12|pfx|jks|keystore|kdbx|ppk)$|^id_(rsa|dsa|ecdsa|ed25519)|^tokens?(\.json)?$"
    r"|(^|[-_./])(secrets?|credentials?|passwords?|api[-_]?keys?)($|[-_./])",
    re.I,
)
# A private key, or a token of a well-known form.
_KEY = re.compile(
    rb"PRIVATE KEY( BLOCK)?-----[^\0]{0,200}?[A-Za-z0-9+/]{40}"
    rb"|\b(AKIA[0-9A-Z]{16}\b|(gh[pousr]|hf|sk_live)_[A-Za-z0-9]{24}|(sk|xox[bp])-[\w-]{0,40}[A-Za-z0-9]{24})"
)
# Other sources that git ignores are mostly generated, and the package needs them.
_SETTINGS_NAME = re.compile(r"setting|conf|local|env|secret|cred|key|token|passw", re.I)


class SuspectedSecret(ValueError):
    """A file is left out because it may hold a secret. The message is the reason."""


def refuse_key(data: bytes) -> bytes:
    """Return `data`, or raise `SuspectedSecret` if it seems to hold a key."""
    if _KEY.search(data):
        raise SuspectedSecret("it seems to hold a key")
    return data


class SecretFilter:
    """Judges files by their names, and by the repository's `.gitignore` files."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._rules: dict[PurePosixPath, list[str]] = {}

    def refuse_name(self, name: str, destination: str) -> None:
        """Raise `SuspectedSecret` for a suspect file. `destination` is its path in the workspace."""
        path = PurePosixPath(name)
        if path.suffix == ".py":
            if _SETTINGS_NAME.search(path.stem) and self._is_ignored(path):
                raise SuspectedSecret("git ignores it, and it may hold secrets")
            return
        # Only folders inside a package count, since the package itself may be called `lib` or `secrets`.
        in_package = destination.partition("/")[2] or destination
        inner_folders = path.parents[: in_package.count("/")]
        if _SECRET_NAME.search(in_package) or _SECRET_NAME.search(path.name):
            raise SuspectedSecret("it is named like a secret")
        if any(map(self._is_ignored, [path, *inner_folders])):
            raise SuspectedSecret("git ignores it")

    def _is_ignored(self, path: PurePosixPath) -> bool:
        # Git itself is not asked, because it may run commands that the repository names.
        ignored = False
        for folder in reversed(path.parents):
            for rule in self._rules_in(folder):
                pattern = rule.removeprefix("!").rstrip("/").removeprefix("**/")
                subject = str(path.relative_to(folder)) if "/" in pattern else path.name
                if fnmatchcase(subject, pattern.lstrip("/")):
                    ignored = not rule.startswith("!")  # the last rule that matches decides
        return ignored

    def _rules_in(self, folder: PurePosixPath) -> list[str]:
        if folder not in self._rules:
            file = self._root / folder / ".gitignore"
            text = file.read_text("utf-8-sig", "replace") if file.is_file() else ""
            lines = map(str.strip, text.splitlines())
            self._rules[folder] = [line for line in lines if line and not line.startswith("#")]
        return self._rules[folder]
