"""Each family's real chat template, as `trl` ships it, on a vocabulary of bytes and its control tokens."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers


@dataclass(frozen=True)
class Family:
    """A chat template, with what its makers say of the model's tokens and abilities."""

    template: str
    eos: str
    end_of_answer: str  # the token with which the model ends a turn
    end_of_calls: str  # and one that has calls
    special: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()  # added tokens that are not marked special
    bos: str | None = None
    reasons: bool = True
    is_parallel: bool = True
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    arguments_as_json: bool = False

    @property
    def source(self) -> str:
        return (files("trl") / "chat_templates" / f"{self.template}.jinja").read_text("utf-8")


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


def _deepseek(words: str) -> str:
    bar = "\N{FULLWIDTH VERTICAL LINE}"
    return "<" + bar + words.replace("_", "\N{LOWER ONE EIGHTH BLOCK}") + bar + ">"


def _qwen(template: str) -> Family:
    return Family(template, *["<|im_end|>"] * 3, special=("<|im_start|>",), tags=_QWEN_TAGS)


_QWEN_TAGS = _words("<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>")
_DEEPSEEK_TAGS = _words(
    "User Assistant tool_sep tool_calls_begin tool_calls_end tool_call_begin tool_call_end "
    "tool_outputs_begin tool_outputs_end tool_output_begin tool_output_end"
)

FAMILIES = {
    "llama": Family(
        "llama3_1",
        *["<|eot_id|>"] * 3,
        special=_words("<|start_header_id|> <|end_header_id|> <|eom_id|> <|python_tag|>"),
        bos="<|begin_of_text|>",
        reasons=False,
        is_parallel=False,
    ),
    "qwen3": _qwen("qwen3"),
    "qwen3_moe": _qwen("qwen3_thinking_2507"),
    "qwen3_5": _qwen("qwen3_5_think"),
    "gpt_oss": Family(
        "gptoss",
        eos="<|return|>",
        end_of_answer="<|return|>",
        end_of_calls="<|call|>",
        special=_words("<|start|> <|end|> <|channel|> <|message|> <|constrain|>"),
        is_parallel=False,
    ),
    "gemma4": Family(
        "gemma4_v5",
        eos="<eos>",
        end_of_answer="<turn|>",
        end_of_calls="<|tool_response>",
        special=_words(
            '<|turn> <|think|> <|channel> <channel|> <|tool> <tool|> <|tool_call> <tool_call|> <|"|> '
            "<tool_response|>"
        ),
        bos="<bos>",
        options={"enable_thinking": True},
    ),
    "mistral": Family(
        "mistral_medium_3_5",
        *["</s>"] * 3,
        special=_words(
            "[INST] [/INST] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] "
            "[TOOL_CALLS] [ARGS] [TOOL_RESULTS] [/TOOL_RESULTS] [THINK] [/THINK]"
        ),
        bos="<s>",
        options={"reasoning_effort": "high"},
    ),
    "glm4_moe": Family(
        "glm4moe",
        eos="<|endoftext|>",
        end_of_answer="<|user|>",
        end_of_calls="<|observation|>",
        special=_words("[gMASK] <sop> <|system|> <|assistant|>"),
        tags=(*_QWEN_TAGS, *_words("<arg_key> </arg_key> <arg_value> </arg_value>")),
    ),
    "deepseek_v3": Family(
        "deepseekv3_v4",
        *[_deepseek("end_of_sentence")] * 3,
        tags=("<think>", "</think>", *map(_deepseek, _DEEPSEEK_TAGS)),
        bos=_deepseek("begin_of_sentence"),
        reasons=False,
        arguments_as_json=True,
    ),
    "olmo3": Family(
        "olmo3_instruct",
        eos="<|endoftext|>",
        end_of_answer="<|im_end|>",
        end_of_calls="<|im_end|>",
        special=("<|im_start|>",),
        tags=_words("<functions> </functions> <function_calls> </function_calls>"),
        reasons=False,
    ),
    "lfm2": Family(
        "lfm2_2_5_v3",
        *["<|im_end|>"] * 3,
        special=("<|im_start|>",),
        tags=_words("<think> </think> <|tool_call_start|> <|tool_call_end|>"),
        bos="<|startoftext|>",
    ),
}


@functools.cache
def tokenizer_for(family: Family) -> Any:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens([family.end_of_answer, family.end_of_calls, *family.special])
    core.add_tokens(list(family.tags))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token=family.bos, eos_token=family.eos, chat_template=family.source
    )
