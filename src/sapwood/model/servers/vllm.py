from sapwood.core.sampling import Request
from sapwood.model.servers.client import RETRIES, Drawn, Server, WeightSnapshot


class Vllm(Server):
    for_adapters = (
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora, --max-loras 2 and a --max-lora-rank that fits"
    )
    for_weights = "VLLM_SERVER_DEV_MODE=1"
    for_temperature = "with --logprobs-mode processed_logprobs"

    async def draw(self, request: Request, edition: WeightSnapshot) -> Drawn:
        body = {
            "model": edition.name if edition.is_adapter else self.model,
            "prompt": list(request.context),
            "max_tokens": request.max_tokens,
            "temperature": request.temperature,
            "top_p": 1.0,
            "top_k": 0,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "stop_token_ids": sorted(request.stop_ids),
            "seed": request.seed,
            "logprobs": 0,
            "return_token_ids": True,
            "cache_salt": edition.name,
        }
        choice = (await self.ask("/v1/completions", body, retries=RETRIES))["choices"][0]
        return Drawn(choice["token_ids"], choice["logprobs"]["token_logprobs"])

    async def load(self, edition: WeightSnapshot) -> None:
        if edition.is_adapter:
            await self.ask(
                "/v1/load_lora_adapter", {"lora_name": edition.name, "lora_path": str(edition.folder)}
            )
            return
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(edition.folder)}}
        await self.ask("/pause", {})  # which clears the cache, and lends its memory to the loading
        try:
            await self.ask("/collective_rpc", reload)
        finally:
            await self.ask("/resume", {})

    async def unload(self, edition: WeightSnapshot) -> None:
        if edition.is_adapter:
            await self.ask("/v1/unload_lora_adapter", {"lora_name": edition.name})
