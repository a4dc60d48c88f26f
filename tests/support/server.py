"""A stand-in for an OpenAI-compatible server, on loopback."""

import asyncio
import contextlib
import json
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from sapwood.config.models import ModelSettings
from sapwood.envs.options import open_endpoint


@dataclass
class Refusal:
    status: int
    message: str = "no"
    headers: dict = field(default_factory=dict)
    fields: dict = field(default_factory=dict)  # of the error, beside its message


@dataclass
class Seen:
    url: str = ""
    requests: list = field(default_factory=list)
    keys: list = field(default_factory=list)
    times: list = field(default_factory=list)
    active: int = 0
    most_active: int = 0


class Quiet(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextlib.contextmanager
def on_loopback(handler, port=0):
    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", port), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextlib.contextmanager
def serving(answer, *, shows_tools=True, greet=lambda request: "Hi"):
    """`answer(request)` gives text, a message or a `Refusal`, and `greet` does so for the probes.

    A message may hold the choice's `finish_reason`, and fields of the `usage`.
    """
    seen, lock = Seen(), threading.Lock()

    class Handler(Quiet):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            is_probe = request["messages"][0]["content"] == "Hello"
            result = greet(request) if is_probe else self.counted(request)
            if isinstance(result, Refusal):
                return self.send(
                    result.status, {"error": {"message": result.message} | result.fields}, result.headers
                )
            message = {"role": "assistant"} | ({"content": result} if isinstance(result, str) else result)
            usage = {
                "prompt_tokens": 15 if "tools" in request and shows_tools else 10,
                "completion_tokens": 3,
            }
            usage["total_tokens"] = sum(usage.values())
            usage |= message.pop("usage", {})
            choice = {"index": 0, "message": message, "finish_reason": message.pop("finish_reason", "stop")}
            head = {"id": "c", "object": "chat.completion", "created": 0, "model": request["model"]}
            self.send(200, head | {"choices": [choice], "usage": usage}, {})

        def counted(self, request):
            with lock:
                seen.requests.append(request)
                seen.keys.append(self.headers["Authorization"])
                seen.times.append(time.monotonic())
                seen.active += 1
                seen.most_active = max(seen.most_active, seen.active)
            try:
                return answer(request)
            finally:
                with lock:
                    seen.active -= 1

        def send(self, status, body, headers):
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                for name, value in (headers | {"Content-Type": "application/json"}).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

    with on_loopback(Handler) as url:
        seen.url = f"{url}/v1"
        yield seen


def with_endpoint(server, work, **changes):
    async def run():
        settings = {"concurrency": 2, "timeout": 20, "retries": 1, "prices": (1e6, 1e6), "rate_limit_wait": 0}
        model = open_endpoint(ModelSettings(name="m", url=server.url, **settings | changes))
        try:
            return await work(model)
        finally:
            await model.close()

    return asyncio.run(run())
