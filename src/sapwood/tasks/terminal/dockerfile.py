"""Translating a plain Dockerfile to a shell script, or saying why it needs Docker."""

import json
import posixpath
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from sapwood.envs.files.rows import bad_file, read_text

CONTEXT = "/.context"  # where the script finds the files beside the Dockerfile
_PLAIN_IMAGE = re.compile(r"(docker\.io/)?(library/)?(ubuntu|debian|python)([:@]\S+)?")
_SYSTEM_FOLDERS = set("/ /bin /dev /etc /home /lib /lib32 /lib64 /opt /proc /root /sbin /sys /usr".split())
# Package managers, commands that act as root, and downloads from anywhere but this machine.
_NEEDS_NETWORK_OR_ROOT = re.compile(
    r"\b((apt(-get)?|apk|yum|dnf|pip3?|conda|npm|gem|cargo)( +-\S+)* +(install|update|add|ci)"
    r"|uv +(add|sync|tool)|uvx|npx|git +clone|sudo|useradd|adduser|chown"
    r"|(curl|wget)(?=.*https?://(?!localhost|127\.)))\b"
)


class NeedsDocker(Exception):
    """The sandbox cannot run a task. The message completes a sentence that starts with the task's name."""


@dataclass
class Build:
    """A Dockerfile's instructions as bash. Its fields are part of a task's data, and so of its digest."""

    script: list[str] = field(default_factory=list)  # lines of bash
    exports: list[str] = field(default_factory=list)  # those of them that set a variable
    workdir: str = "/app"
    folders: list[str] = field(default_factory=lambda: ["/app"])  # at the root, and written to

    def enter(self, folder: str) -> None:
        self.workdir = self._writable(folder)
        self.script += [f"mkdir -p {shlex.quote(self.workdir)}", f"cd {shlex.quote(self.workdir)}"]

    def export(self, assignments: str) -> None:
        line = f"export {assignments}"
        self.exports.append(line)
        self.script.append(line)

    def copy(self, context: Path, sources: list[Path], destination: str) -> None:
        path = self._writable(destination)
        for source in sources:
            staged = shlex.quote(f"{CONTEXT}/{source.relative_to(context).as_posix()}")
            if source.is_dir():
                staged += "/."  # Docker copies a folder's contents, and not the folder
            goes_into_folder = source.is_dir() or destination.endswith("/")
            folder = path if goes_into_folder else posixpath.dirname(path)
            self.script.append(f"mkdir -p {shlex.quote(folder)}")
            self.script.append(f"cp -R {staged} {shlex.quote(path)}")

    def _writable(self, relative: str) -> str:
        """Return the absolute path, and note its folder at the root as one that the sandbox must provide."""
        path = posixpath.normpath(posixpath.join(self.workdir, relative))
        top = "/" + path.split("/")[1]
        if top in _SYSTEM_FOLDERS or "$" in path:
            raise NeedsDocker(f"writes to {path}")
        if top not in self.folders:
            self.folders.append(top)
        return path


def require_plain_image(image: str) -> None:
    """Refuse any but a base image, for which the machine's own programs can stand in."""
    if not _PLAIN_IMAGE.fullmatch(image):
        raise NeedsDocker(f"starts from the image {image}")


def require_self_contained(script: str, where: str) -> None:
    """Refuse a script that installs or downloads something, or acts as root."""
    commands = re.sub(r"(?m)^\s*#.*|\\\n", " ", script)  # without comments and line continuations
    match = _NEEDS_NETWORK_OR_ROOT.search(commands)
    if match:
        raise NeedsDocker(f"runs `{match[0]}` in {where}, which takes a network or root")


def read_dockerfile(path: Path) -> Build:
    """Translate a Dockerfile of one stage, or raise `NeedsDocker`."""
    context = path.parent
    where = f"{context.name}/Dockerfile"
    if (context / ".dockerignore").exists():  # it may be all that keeps an answer out of the image
        raise NeedsDocker(f"has {context.name}/.dockerignore")
    build = Build()
    has_base_image = False
    for word, rest in _instructions(read_text(path)):
        if "<<" in rest or (rest.startswith("--") and word != "FROM"):
            raise NeedsDocker(f"has `{word} {rest:.40}` in {where}")
        match word:
            case "FROM" if not has_base_image:
                operands = [part for part in rest.split() if not part.startswith("--")]
                require_plain_image(operands[0] if operands else "")
                has_base_image = True
            case "WORKDIR":
                build.enter(rest.strip("\"'"))
            case "ENV" if re.match(r"\w+=", rest):
                build.export(rest)
            case "ENV":  # the older form, ENV NAME value
                build.export(re.sub(r"(\w+)\s+(.*)", r'\1="\2"', rest))
            case "COPY":
                *patterns, destination = _words(rest, path)
                sources = [source for pattern in patterns for source in _matches(pattern, path)]
                build.copy(context, sources, destination)
            case "RUN":
                command = shlex.join(_words(rest, path)) if rest.startswith('["') else rest
                require_self_contained(command, where)
                build.script.append(f"sh -c {shlex.quote(command)}")
            case "CMD" | "EXPOSE" | "LABEL" | "MAINTAINER":
                pass
            case _:
                raise NeedsDocker(f"has `{word} {rest:.40}` in {where}")
    return build


def _instructions(text: str) -> Iterator[tuple[str, str]]:
    """Yield each instruction's first word in capitals, and the rest of its line."""
    without_comments = re.sub(r"(?m)^\s*#.*\n?", "", text)
    joined = re.sub(r"\\[ \t]*\n", "", without_comments)
    for word, rest in re.findall(r"(?m)^\s*(\S+)[ \t]*(.*)", joined):
        yield word.upper(), rest.strip()


def _words(text: str, dockerfile: Path) -> list[str]:
    try:
        words = json.loads(text) if text.startswith("[") else shlex.split(text)
    except ValueError:
        words = []
    if not words:
        raise bad_file(dockerfile, f"{text!r:.60} cannot be read. Fix that line.")
    return [str(word) for word in words]


def _matches(pattern: str, dockerfile: Path) -> list[Path]:
    # Resolved from the root, no `..` leads out of the Dockerfile's folder.
    relative = posixpath.normpath(f"/{pattern}").lstrip("/")
    paths = sorted(dockerfile.parent.glob(relative)) if relative else [dockerfile.parent]
    if not paths:
        raise bad_file(dockerfile, f"it copies {pattern}, which is not there. Add it, or fix that line.")
    return paths
