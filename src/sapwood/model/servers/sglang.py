"""The client of an SGLang server."""

from typing import Any

from sapwood.core.sampling import Request
from sapwood.model.servers.client import RETRIES, Generation, InferenceServer, WeightSnapshot

_ADMIN_KEY = "an --admin-api-key that is the key in sampler.key_env"


class Sglang(InferenceServer):
    flags_for_adapters = (
        f"--enable-lora, a --max-lora-rank that fits, --lora-target-modules all, --dp-size 1 and {_ADMIN_KEY}"
    )
    flags_for_weights = f"the model in model.name and {_ADMIN_KEY}"
    flags_for_temperature = "without SGLANG_RETURN_ORIGINAL_LOGPROB"

    async def connect(self) -> None:
        await super().connect()
        info = await self.call("/server_info")
        self.context_limit = min(self.context_limit, info["max_req_input_len"])

    async def generate(self, request: Request, snapshot: WeightSnapshot) -> Generation:
        sampling = {
            "max_new_tokens": request.max_tokens,
            "temperature": request.temperature,
            "top_p": 1.0,
            "top_k": -1,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "stop_token_ids": sorted(request.stop_ids),
            "sampling_seed": request.seed,
        }
        body: dict[str, Any] = {
            "input_ids": list(request.context),
            "sampling_params": sampling,
            "return_logprob": True,
            "cache_salt": snapshot.name,
        }
        if snapshot.is_adapter:
            body["lora_path"] = snapshot.name
        reply = await self.call("/generate", body, retries=RETRIES)
        ids = reply["output_ids"]
        entries = reply["meta_info"]["output_token_logprobs"]  # each starts with the log-prob
        return Generation(ids, [entry[0] for entry in entries])

    async def load(self, snapshot: WeightSnapshot) -> None:
        name = snapshot.name
        path = str(snapshot.folder)
        if snapshot.is_adapter:
            await self._command("/load_lora_adapter", {"lora_name": name, "lora_path": path})
        else:
            await self._command(
                "/update_weights_from_disk", {"model_path": path, "weight_version": name, "flush_cache": True}
            )

    async def unload(self, snapshot: WeightSnapshot) -> None:
        if snapshot.is_adapter:
            await self._command("/unload_lora_adapter", {"lora_name": snapshot.name})

    async def _command(self, path: str, body: dict[str, Any]) -> None:
        """Call a route that reports its success in the body of the reply."""
        reply = await self.call(path, body)
        if not (isinstance(reply, dict) and reply.get("success")):
            raise self.failure(path, str(reply))
