"""The client of a vLLM server."""

import asyncio

import torch

from sapwood.core.sampling import Request
from sapwood.model.servers.client import RETRIES, Generation, InferenceServer, ServerAddress, WeightSnapshot


class Vllm(InferenceServer):
    flags_for_adapters = (
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora, --max-loras 2 and a --max-lora-rank that fits"
    )
    flags_for_weights = "VLLM_SERVER_DEV_MODE=1"
    flags_for_temperature = "with --logprobs-mode processed_logprobs"

    def __init__(self, address: ServerAddress, timeout: float) -> None:
        super().__init__(address, timeout)
        self._is_asleep = False
        self._changing_state = asyncio.Lock()

    async def sleep(self) -> None:
        async with self._changing_state:
            if self._address.sleeps and not self._is_asleep:
                await self.call("/sleep?level=1", {})  # its weights wait in main memory
                self._is_asleep = True

    async def generate(self, request: Request, snapshot: WeightSnapshot) -> Generation:
        await self._wake()
        body = {
            "model": snapshot.name if snapshot.is_adapter else self.model,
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
            "logprobs": 0,  # of the sampled token, and of no alternatives
            "return_token_ids": True,
            "cache_salt": snapshot.name,
        }
        reply = await self.call("/v1/completions", body, retries=RETRIES)
        choice = reply["choices"][0]
        return Generation(choice["token_ids"], choice["logprobs"]["token_logprobs"])

    async def load(self, snapshot: WeightSnapshot) -> None:
        await self._wake()
        if snapshot.is_adapter:
            await self.call(
                "/v1/load_lora_adapter", {"lora_name": snapshot.name, "lora_path": str(snapshot.folder)}
            )
            return
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(snapshot.folder)}}
        await self.call("/pause", {})  # which clears the cache, and lends its memory to the loading
        try:
            await self.call("/collective_rpc", reload)
        finally:
            await self.call("/resume", {})

    async def unload(self, snapshot: WeightSnapshot) -> None:
        if snapshot.is_adapter:
            await self.call("/v1/unload_lora_adapter", {"lora_name": snapshot.name})

    async def _wake(self) -> None:
        async with self._changing_state:
            if self._is_asleep:
                torch.cuda.empty_cache()  # or this process would keep the memory that the update took
                await self.call("/wake_up", {})
                self._is_asleep = False
