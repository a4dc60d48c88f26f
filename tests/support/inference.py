"""A server that speaks the contracts of vLLM and SGLang, with a plain `transformers` model behind them.

It shares no code with Sapwood's sampler. Like the real ones it truncates unless told not to, and has a
prefix cache, which its `fault` can leave stale.
"""

import argparse
import contextlib
import copy
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import peft
import torch
import transformers

from tests.support.server import Quiet, on_loopback

_LOADING = threading.Lock()  # `transformers` changes global state while it loads


def load(path, fault=None):
    """The fault "bfloat16" computes in that type, and "rounds to bfloat16" only rounds the weights."""
    name = (fault or "").removeprefix("rounds to ")
    dtype = getattr(torch, name) if name in ("bfloat16", "float16") else torch.float32
    with _LOADING:
        model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=dtype)
    return model if name == fault else model.float()


class Inference:
    def __init__(self, folder, fault=None):
        self.fault, self.model, self.adapters, self.prefixes = fault, load(folder, fault), {}, {}
        self.prompts, self.url, self.paused = [], "", False
        self.asleep = False

    def generate(self, prompt, adapter, salt, most, options):
        model, temperature = self.adapters[adapter] if adapter else self.model, options["temperature"]
        assert not self.paused and not self.asleep
        self.prompts.append(prompt)
        key = tuple(prompt) if self.fault == "stale cache" else (tuple(prompt), adapter, salt)
        if key not in self.prefixes:
            self.prefixes[key] = model(torch.tensor([prompt[:-1]])).past_key_values
        cache, ids, logprobs = copy.deepcopy(self.prefixes[key]), [], []
        generator = torch.Generator().manual_seed(options.get("seed") or options.get("sampling_seed") or 0)
        while len(ids) < most and not {*ids[-1:]} & {*options["stop_token_ids"]}:
            raw = model(torch.tensor([(prompt + ids)[-1:]]), cache=cache).logits[0, -1].float()
            logits = raw / (temperature or 1)
            top_k = options.get("top_k", 20)
            if top_k > 0:
                logits = logits.masked_fill(logits < logits.topk(top_k).values[-1], -torch.inf)
            drawn = logits.softmax(0).multinomial(1, generator=generator) if temperature else logits.argmax()
            ids.append(int(drawn))
            logprobs.append((raw if self.fault == "raw" else logits).log_softmax(0)[ids[-1]].item())
        return ids, logprobs[:-1] if self.fault == "short" else logprobs

    def answer(self, path, body):
        match path:
            case "/v1/models":
                return {"data": [{"id": "served", "max_model_len": 512}]}
            case "/v1/completions":
                assert body["return_token_ids"] and body["logprobs"] == 0
                adapter = None if body["model"] == "served" else body["model"]
                ids, logprobs = self.generate(
                    body["prompt"], adapter, body["cache_salt"], body.get("max_tokens", 16), body
                )
                return {"choices": [{"token_ids": ids, "logprobs": {"token_logprobs": logprobs}}]}
            case "/generate":
                assert body["return_logprob"]
                options = body["sampling_params"]
                ids, logprobs = self.generate(
                    body["input_ids"],
                    body.get("lora_path"),
                    body["cache_salt"],
                    options["max_new_tokens"],
                    options,
                )
                entries = [[logprob, token, None] for logprob, token in zip(logprobs, ids, strict=False)]
                return {"output_ids": ids, "meta_info": {"output_token_logprobs": entries}}
            case "/v1/load_lora_adapter" | "/load_lora_adapter":
                assert body["lora_name"] not in self.adapters
                with _LOADING:
                    adapted = peft.PeftModel.from_pretrained(copy.deepcopy(self.model), body["lora_path"])
                self.adapters[body["lora_name"]] = self.model if self.fault == "deaf" else adapted
            case "/v1/unload_lora_adapter" | "/unload_lora_adapter":
                del self.adapters[body["lora_name"]]
            case "/collective_rpc" | "/update_weights_from_disk":
                assert self.fault != "no updates" and body.get("method", "reload_weights") == "reload_weights"
                assert self.paused == (path == "/collective_rpc")
                model = load(body.get("model_path") or body["kwargs"]["weights_path"], self.fault)
                self.model = self.model if self.fault == "deaf" else model
            case "/pause" | "/resume":
                self.paused = path == "/pause"
            case "/sleep" | "/wake_up":
                assert self.asleep == (path == "/wake_up")
                self.asleep = path == "/sleep"
                print(path, flush=True)
            case "/health":
                pass
            case "/server_info":
                return {"max_req_input_len": 506}
            case _:
                raise LookupError(path)
        return "Success" if path.startswith("/v1") else {"success": True}


@contextlib.contextmanager
def inference_server(folder, fault=None, port=0, key=None):
    state = Inference(folder, fault)

    class Handler(Quiet):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            try:
                assert not key or self.path == "/health" or self.headers["Authorization"] == f"Bearer {key}"
                with torch.no_grad():
                    status, reply = 200, state.answer(self.path.partition("?")[0], body)
            except (AssertionError, LookupError) as error:
                status, reply = 404, {"detail": repr(error)}
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                self.send_header(
                    "Content-Type", "text/plain" if isinstance(reply, str) else "application/json"
                )
                self.end_headers()
                self.wfile.write((reply if isinstance(reply, str) else json.dumps(reply)).encode())

        do_GET = do_POST

    with on_loopback(Handler, port) as state.url:
        yield state


def serve_as_a_program():
    """Stand in for either server's own module. It has a worker, as they do, and notes both in a journal."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--model", "--model-path")
    parser.add_argument("--port", type=int)
    parser.add_argument("--config")
    parser.add_argument("--journal", type=Path)
    options, _ = parser.parse_known_args()
    keys = json.loads(Path(options.config).read_text()) if options.config else {}
    key = keys.get("admin-api-key") or os.environ["VLLM_API_KEY"]
    worker = subprocess.Popen(["sleep", "600"])
    options.journal.write_text(json.dumps({"pids": [os.getpid(), worker.pid], "key": key, "argv": sys.argv}))
    with inference_server(options.model, port=options.port, key=key):
        worker.wait()
    raise MemoryError(f"the worker with the key {key} is gone")
