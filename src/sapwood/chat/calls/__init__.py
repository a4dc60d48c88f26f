"""Tool calls, read and written in each family's own format."""

from sapwood.chat.calls.base import BadCall, CallFormat, typed
from sapwood.chat.calls.deepseek import DeepSeekV3Format, DeepSeekV31Format, DsmlFormat
from sapwood.chat.calls.gemma import Gemma4Format
from sapwood.chat.calls.glm import Glm45Format, Glm47Format
from sapwood.chat.calls.harmony import HarmonyFormat
from sapwood.chat.calls.line import LineFormat, as_reply, usage
from sapwood.chat.calls.llama import LlamaFormat
from sapwood.chat.calls.mistral import MistralFormat, MistralListFormat
from sapwood.chat.calls.pythonic import Lfm2Format, Olmo3Format
from sapwood.chat.calls.qwen import HermesFormat, XmlFormat
from sapwood.chat.calls.values import as_text, as_value

__all__ = [
    "FORMATS",
    "BadCall",
    "CallFormat",
    "HermesFormat",
    "LineFormat",
    "as_reply",
    "as_text",
    "as_value",
    "typed",
    "usage",
]

FORMATS: dict[str, type[CallFormat]] = {
    "line": LineFormat,
    "hermes": HermesFormat,
    "xml": XmlFormat,
    "llama": LlamaFormat,
    "harmony": HarmonyFormat,
    "gemma4": Gemma4Format,
    "mistral": MistralFormat,
    "mistral_list": MistralListFormat,
    "glm45": Glm45Format,
    "glm47": Glm47Format,
    "deepseek_v3": DeepSeekV3Format,
    "deepseek_v31": DeepSeekV31Format,
    "dsml": DsmlFormat,
    "olmo3": Olmo3Format,
    "lfm2": Lfm2Format,
}
