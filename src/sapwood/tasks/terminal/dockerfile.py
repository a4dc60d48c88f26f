"""The plain part of a Dockerfile as a shell script, and the reason if there is more to it."""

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
_SYSTEM = set("/ /bin /dev /etc /home /lib /lib32 /lib64 /opt /proc /root /sbin /sys /usr".split())
_BEYOND_THE_SANDBOX = re.compile(
    r"\b((apt(-get)?|apk|yum|dnf|pip3?|conda|npm|gem|cargo)( +-\S+)* +(install|update|add|ci)"
    r"|uv +(add|sync|tool)|uvx|npx|git +clone|sudo|useradd|adduser|chown"
    r"|(curl|wget)(?=.*https?://(?!localhost|127\.)))\b"
)


class NeedsDocker(Exception):
    """Its text follows the task's name in a sentence."""


@dataclass
class Build:
    script: list[str] = field(default_factory=list)  # lines of bash
    exports: list[str] = field(default_factory=list)  # those of them that set a variable
    workdir: str = "/app"
    folders: list[str] = field(default_factory=lambda: ["/app"])  # at the root, and written to

    def enter(self, folder: str) -> None:
        self.workdir = self._writable(folder)
        self.script += [f"mkdir -p {shlex.quote(self.workdir)}", f"cd {shlex.quote(self.workdir)}"]

    def export(self, assignments: str) -> None:
        self.exports.append(f"export {assignments}")
        self.script.append(self.exports[-1])

    def copy(self, context: Path, sources: list[Path], destination: str) -> None:
        target = shlex.quote(path := self._writable(destination))
        for source in sources:
            staged = shlex.quote(f"{CONTEXT}/{source.relative_to(context).as_posix()}")
            is_folder = source.is_dir() or destination.endswith("/")
            self.script.append(f"mkdir -p {target if is_folder else shlex.quote(posixpath.dirname(path))}")
            self.script.append(f"cp -R {staged}{'/.' * source.is_dir()} {target}")

    def _writable(self, given: str) -> str:
        path = posixpath.normpath(posixpath.join(self.workdir, given))
        if (top := "/" + path.split("/")[1]) in _SYSTEM or "$" in path:
            raise NeedsDocker(f"writes to {path}")
        self.folders += [top] * (top not in self.folders)
        return path


def require_plain_image(image: str) -> None:
    """The machine's own programs can stand in only for an image that has little else."""
    if not _PLAIN_IMAGE.fullmatch(image):
        raise NeedsDocker(f"starts from the image {image}")


def require_self_contained(script: str, where: str) -> None:
    if found := _BEYOND_THE_SANDBOX.search(re.sub(r"(?m)^\s*#.*|\\\n", " ", script)):
        raise NeedsDocker(f"runs `{found[0]}` in {where}, which takes a network or root")


def read_dockerfile(path: Path) -> Build:
    build, context, where, stages = Build(), path.parent, f"{path.parent.name}/Dockerfile", 0
    if (context / ".dockerignore").exists():  # it may be all that keeps an answer out of the image
        raise NeedsDocker(f"has {context.name}/.dockerignore")
    for word, rest in _instructions(read_text(path)):
        if "<<" in rest or (rest.startswith("--") and word != "FROM"):
            raise NeedsDocker(f"has `{word} {rest:.40}` in {where}")
        match word:
            case "FROM" if not stages:
                require_plain_image(next((part for part in rest.split() if not part.startswith("--")), ""))
                stages += 1
            case "WORKDIR":
                build.enter(rest.strip("\"'"))
            case "ENV":
                build.export(rest if re.match(r"\w+=", rest) else re.sub(r"(\w+)\s+(.*)", r'\1="\2"', rest))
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
    joined = re.sub(r"\\[ \t]*\n", "", re.sub(r"(?m)^\s*#.*\n?", "", text))
    for word, rest in re.findall(r"(?m)^\s*(\S+)[ \t]*(.*)", joined):
        yield word.upper(), rest.strip()


def _words(text: str, dockerfile: Path) -> list[str]:
    try:
        words = json.loads(text) if text.startswith("[") else shlex.split(text)
    except ValueError:
        words = []
    if not words:
        raise bad_file(dockerfile, f"{text!r:.60} cannot be read. Mend that line.")
    return [str(word) for word in words]


def _matches(pattern: str, dockerfile: Path) -> list[Path]:
    inside = posixpath.normpath(f"/{pattern}").lstrip("/")
    if not (found := sorted(dockerfile.parent.glob(inside)) if inside else [dockerfile.parent]):
        raise bad_file(dockerfile, f"it copies {pattern}, which is not there. Add it, or mend that line.")
    return found
