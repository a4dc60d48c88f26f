"""A stand-in for the Hugging Face Hub, on loopback. The real client downloads from it."""

import hashlib
import json
import re
from dataclasses import dataclass, field

from tests.support.server import Quiet

ROUTE = re.compile(
    r"/(?:api/models/(?P<api>[^/]+/[^/?]+)(?:/(?P<view>revision|tree)/(?P<at>[^/?]+)(?P<folder>/[^?]+)?)?"
    r"|(?P<name>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<file>[^?]+))"
)


@dataclass
class Repository:
    commits: dict = field(default_factory=dict)  # each commit's files
    branches: dict = field(default_factory=dict)
    token: str | None = None  # the one that has access, if it is gated

    def push(self, folder, branch="main"):
        files = {path.name: path.read_bytes() for path in folder.iterdir()}
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.commits[commit] = files
        self.branches[branch] = commit
        return commit


def hub_of(repositories):
    class Hub(Quiet):
        def do_GET(self):
            route = ROUTE.match(self.path)
            repository = route and repositories.get(route["api"] or route["name"])
            if not repository:
                return self.send(404, {"X-Error-Code": "RepoNotFound"})
            revision = route["at"] or route["revision"] or "main"
            commit = repository.branches.get(revision, revision)
            if commit not in repository.commits:
                return self.send(404, {"X-Error-Code": "RevisionNotFound"})
            files = repository.commits[commit]
            if route["folder"]:
                return self.send(404, {"X-Error-Code": "EntryNotFound"})
            if route["api"]:
                tree = [
                    {"type": "file", "path": name, "size": len(files[name]), "oid": "0"} for name in files
                ]
                model = {
                    "id": route["api"],
                    "sha": commit,
                    "siblings": [{"rfilename": name} for name in files],
                }
                return self.send(200, {}, json.dumps(tree if route["view"] == "tree" else model).encode())

            given = self.headers["Authorization"]
            if repository.token and given != f"Bearer {repository.token}":
                return self.send(403 if given else 401, {"X-Error-Code": "GatedRepo"})
            if route["file"] not in files:
                return self.send(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
            content = files[route["file"]]
            self.send(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}, content)

        do_HEAD = do_GET

        def send(self, status, headers, body=b""):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": str(len(body))}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

    return Hub
