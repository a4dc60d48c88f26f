from typing import Any

from sapwood.core.sampling import Request
from sapwood.model.servers.client import RETRIES, Drawn, Server, WeightSnapshot


class Sglang(Server):
    for_adapters = "--enable-lora, a --max-lora-rank that fits, --lora-target-modules all and --dp-size 1"
    for_weights = "the model in model.name"
    for_temperature = "without SGLANG_RETURN_ORIGINAL_LOGPROB"

    async def introduce(self) -> None:
        await super().introduce()
        self.context_limit = min(self.context_limit, (await self.ask("/server_info"))["max_req_input_len"])

    async def draw(self, request: Request, edition: WeightSnapshot) -> Drawn:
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
        body = {
            "input_ids": list(request.context),
            "sampling_params": sampling,
            "return_logprob": True,
            "cache_salt": edition.name,
            **({"lora_path": edition.name} if edition.is_adapter else {}),
        }
        reply = await self.ask("/generate", body, retries=RETRIES)
        return Drawn(reply["output_ids"], [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]])

    async def load(self, edition: WeightSnapshot) -> None:
        name, path = edition.name, str(edition.folder)
        if edition.is_adapter:
            await self._order("/load_lora_adapter", {"lora_name": name, "lora_path": path})
        else:
            await self._order(
                "/update_weights_from_disk", {"model_path": path, "weight_version": name, "flush_cache": True}
            )

    async def unload(self, edition: WeightSnapshot) -> None:
        if edition.is_adapter:
            await self._order("/unload_lora_adapter", {"lora_name": edition.name})

    async def _order(self, path: str, body: dict[str, Any]) -> None:
        if not (isinstance(reply := await self.ask(path, body), dict) and reply.get("success")):
            raise self.failure(path, str(reply))
