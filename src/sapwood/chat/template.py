"""A tokenizer and its chat template, as the few operations that a transcript needs."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jinja2

from sapwood.chat import channels
from sapwood.chat.control_tokens import BREAK, ControlTokens
from sapwood.chat.entries import EntryWriter, list_tools, without_surrogates
from sapwood.chat.fields import map_texts
from sapwood.chat.images import ImageMarks, tokenizer_of
from sapwood.chat.native import find_conventions
from sapwood.chat.reasoning import HARMONY, THINK
from sapwood.chat.system_messages import with_one_system_message, without_system_message
from sapwood.core.env import ToolCall
from sapwood.core.errors import InputError
from sapwood.core.message import Message, images_in

_PLACEHOLDER = "\ufdd1reply\ufdd1"  # a text that no template changes, to find where it puts a message
_CUT_MARKER = "\n[... {} tokens cut ...]\n"
_CACHE_SIZE = 256  # the episodes of a group say and see much the same
_GREETING = Message.of("user", "Hello")

# For a base model, which has no template of its own.
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}\n\n{% endfor %}"
    "{{ 'assistant:\\n' if add_generation_prompt }}"
)
_RAW_TEMPLATE = (
    "{% for message in messages %}{{ message.content }}{{ eos_token if message.role == 'assistant' }}"
    "{% endfor %}"
)


class ChatTemplate:
    """Renders messages as a deployed model sees them, and encodes the text so that none can forge a turn."""

    def __init__(
        self,
        processor: Any,
        *,
        options: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] = (),
        stop_ids: Iterable[int] = (),
    ) -> None:
        self._processor = processor
        tokenizer = tokenizer_of(processor)
        self.tokenizer = tokenizer
        self._marks = None if tokenizer is processor else ImageMarks(processor)
        self._cached_render = functools.lru_cache(_CACHE_SIZE)(self._render)
        self._cached_encode = functools.lru_cache(_CACHE_SIZE)(self._encode_mid_text)
        self._options = dict(options or {})
        self._tools = list(tools)
        self.source = self._template_source(tools)
        self.conventions = find_conventions(tokenizer, self.source, self._options)
        self._controls = ControlTokens(tokenizer, self.source)
        self.special_ids = self._controls.special_ids
        content = self._marks.content if self._marks else lambda text, images: text
        self._writer = EntryWriter(self.conventions, self._controls, content)
        if tools:
            self._options["tools"] = map_texts(self._writer.escape_all_but_tags, self._tools)
        self._anchor: str = tokenizer.eos_token or ""
        self._takes_system = self._shows_system_after([])

        self.end_of_turn = self._find_end_of_turn()
        end_of_calls = self._first_special(self.conventions.after_calls)
        self.end_of_calls = self.end_of_turn if end_of_calls is None else end_of_calls
        ends = {tokenizer.eos_token_id, self.end_of_turn, self.end_of_calls}
        self.stop_ids = frozenset({*stop_ids, *ends} - {None})
        self.reply_prefix = self._find_reply_prefix()
        self._check_options(options or {}, tools)  # last, so that a refusal by the template is named first

    def with_tools(self, tools: Sequence[Mapping[str, Any]]) -> "ChatTemplate":
        """The same template, showing other tools."""
        options = {name: value for name, value in self._options.items() if name != "tools"}
        return type(self)(self._processor, options=options, tools=tools, stop_ids=self.stop_ids)

    def render(self, messages: Sequence[Message]) -> str:
        """The text that the model sees before its next reply."""
        return self._cached_render(tuple(messages))

    def text_after_reply(
        self, before: Sequence[Message], after: Sequence[Message], reply: str = "", stop_text: str = ""
    ) -> str:
        """What the template puts between a reply and the next one, rendered in context.

        It leaves out the end of the turn, if the model has sampled that as `stop_text`.
        """
        has_results = bool(after) and after[0].speaker == "tool"
        calls = self._writer.calls_in(reply) if has_results else ()
        stand_in = _PLACEHOLDER
        if calls:  # the template names them in their results
            marked = [ToolCall(call.name, {"mark": _PLACEHOLDER}) for call in calls]
            stand_in = self.conventions.calls.write_reply("", marked)
        rendered = self.render([*before, Message.of("assistant", stand_in), *after])
        _, found, text = rendered.rpartition(_PLACEHOLDER)
        if not found:
            raise InputError(
                "The chat template leaves the model's replies out. Use the model's own template.", "harness"
            )
        if calls:
            text = text[max(0, text.find(self.decode([self.end_of_calls]))) :]
        if stop_text and self.conventions.reasoning is HARMONY:  # whose past turns end with another token
            text = text.removeprefix(channels.END)
        return text.removeprefix(stop_text)

    def prefill_of(self, prompt: str) -> str:
        """The end of a prompt, where the template may have opened the reasoning."""
        _, _, last_line = prompt.rstrip().rpartition("\n")
        # Some templates put a whole conversation on one line, and the user's text may name the tags.
        return self._controls.tail(last_line, keep=self.conventions.reasoning.tags | THINK.tags)

    def with_tools_listed(self, instructions: str) -> str:
        """The system message. DeepSeek-V3's templates write calls, but leave it to this to show the tools."""
        if not self._tools or self.conventions.shows_tools or self.conventions.tool_format == "line":
            return instructions
        listing = list_tools(self._tools, self.conventions.calls.example)
        return f"{instructions}\n\n{listing}" if instructions else listing

    def encode(self, text: str) -> list[int]:
        """The ids of rendered text. Only the template's own control tokens become control tokens."""
        return self._marks.encode(text, self._encode) if self._marks else self._encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def encode_reply(self, text: str, prefill: str = "") -> list[int]:
        """The ids of a reply that the model did not sample, with the token that would end its turn."""
        conventions = self.conventions
        style = conventions.reasoning
        _, answer = style.split(text)
        end = self.end_of_calls if conventions.calls.read(answer) else self.end_of_turn
        if style.is_open(prefill + text):  # or the whole reply would count as reasoning
            text = conventions.closing + text
        elif style.is_open(prefill) and style.begins(text):
            text = text.lstrip().removeprefix(style.open_tag).removeprefix(style.label)
        elif not style.is_in(text):
            text = conventions.before_answer.removeprefix(self.reply_prefix) + text
        text = self._controls.escape(without_surrogates(text), keep=self._writer.reply_tags)
        return [*self._encode(self.reply_prefix + text), end]

    def count(self, text: str) -> int:
        """The number of tokens that the text takes in an observation."""
        return len(self._encode_as_text(without_surrogates(text)))

    def shorten(self, text: str, max_tokens: int) -> str:
        """The text within about `max_tokens`, keeping both ends and marking the cut."""
        text = without_surrogates(text)
        if len(text.encode()) <= max_tokens:  # a token has a byte at least
            return text
        ids = self._encode_as_text(text)
        if len(ids) <= max_tokens:
            return text
        marker_tokens = len(self._encode_as_text(_CUT_MARKER.format(len(ids))))
        per_end = max(1, (max_tokens - marker_tokens) // 2)
        marker = _CUT_MARKER.format(len(ids) - 2 * per_end)
        return self.decode(ids[:per_end]) + marker + self.decode(ids[-per_end:])

    def _encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for index, piece in enumerate(self._controls.split(text)):
            if index % 2:  # an escaped control token
                ids += self._spell(piece.replace(BREAK, ""))
            elif piece:
                ids += self._cached_encode(piece)
        return ids

    def _spell(self, control: str) -> list[int]:
        """The ordinary tokens that spell a control token."""
        if control not in self._controls.tags:
            return self._encode_splitting_special(control)
        # No option makes a tokenizer split a token that is not special, so it never sees this one whole.
        return [*self._cached_encode(control[0]), *self._encode(self._controls.escape(control[1:]))]

    def _encode_as_text(self, text: str) -> list[int]:
        if any(tag in text for tag in self._controls.tags):
            return self._encode(self._controls.escape(text))
        return self._encode_splitting_special(text)

    def _encode_splitting_special(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)

    def _encode_mid_text(self, text: str) -> list[int]:
        # Some tokenizers put a space before the first word of their input; after an anchor they do not.
        anchor = "" if text[:1].isspace() and self._anchor_eats_space else self._anchor
        ids = self.tokenizer.encode(anchor + text, add_special_tokens=False, verbose=False)
        return ids[1:] if anchor else ids

    @property
    def _anchor_eats_space(self) -> bool:
        token = self.tokenizer.added_tokens_decoder.get(self.tokenizer.eos_token_id)
        return bool(token and token.rstrip)

    def _render(self, messages: Sequence[Message]) -> str:
        if images_in(messages) and not self._marks:
            raise InputError(
                "The environment shows images, and this model reads only text. "
                "Set model.name to a vision-language model, such as HuggingFaceTB/SmolVLM-256M-Instruct.",
                "model",
            )
        escaped = []
        in_opening = True
        for message in self._with_system_message(messages):
            if message.speaker not in ("system", "user"):
                in_opening = False
            escaped.append(message.with_text(self._escape(message, in_opening=in_opening)))
        if any(message.speaker == "system" for message in escaped[1:]) and not self._takes_more_system:
            escaped = with_one_system_message(escaped)
        if not self._takes_system and escaped[0].speaker == "system":
            escaped = without_system_message(escaped)
        return self._apply(escaped)

    def _with_system_message(self, messages: Sequence[Message]) -> Sequence[Message]:
        """The messages, with the tools in the first if the template does not show them."""
        listing = self.with_tools_listed("")
        if not listing:
            return messages
        first, *rest = messages
        if first.speaker == "system":
            return [first.with_text(self.with_tools_listed(first.text)), *rest]
        return [Message.of("system", listing), *messages]

    def _escape(self, message: Message, *, in_opening: bool) -> str:
        return self._writer.escape(message, in_opening=in_opening)

    def _apply(self, messages: Sequence[Message]) -> str:
        marks = self._marks
        entries = self._writer.entries(messages)
        try:
            text = self.tokenizer.apply_chat_template(
                entries,
                chat_template=self.source,
                add_generation_prompt=True,
                tokenize=False,
                **self._options,
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise InputError(
                f"The model's chat template refused the conversation: {error}. "
                "Check harness.tool_format and harness.template_options.",
                "harness",
            ) from None
        return marks.mark(text, images_in(messages)) if marks else text

    def _template_source(self, tools: Sequence[Mapping[str, Any]]) -> str:
        if self.tokenizer.chat_template:
            source: str = self.tokenizer.get_chat_template(tools=list(tools) or None)
            return source
        return _with_any_bos(self.tokenizer, PLAIN_TEMPLATE)

    def _find_end_of_turn(self) -> int:
        """The token that ends a reply. Many models have one that their generation settings do not list."""
        after_reply = self.text_after_reply([_GREETING], [_GREETING])
        if self.conventions.reasoning is HARMONY:  # the token after a past reply also ends the reasoning
            after_reply = channels.RETURN
        special = self._first_special(after_reply)
        return self.tokenizer.eos_token_id if special is None else special

    def _first_special(self, text: str) -> int | None:
        """The special token with which a text begins, if it does."""
        ids = self.encode(text.lstrip())
        return ids[0] if ids and ids[0] in self.special_ids else None

    def _find_reply_prefix(self) -> str:
        """A space, for a template that ends the prompt at "Assistant:" and writes one before the reply."""
        rendered = self.render([_GREETING, Message.of("assistant", _PLACEHOLDER), _GREETING])
        before_reply, _, _ = rendered.partition(_PLACEHOLDER)
        return " " if before_reply == self.render([_GREETING]) + " " else ""

    @functools.cached_property
    def _takes_more_system(self) -> bool:
        """Whether it shows a system message that is not the first message."""
        histories = ([Message.of("system", "Hello")], [_GREETING, Message.of("assistant", "Hello")])
        return self._takes_system and all(map(self._shows_system_after, histories))

    def _shows_system_after(self, messages: Sequence[Message]) -> bool:
        try:
            return _PLACEHOLDER in self._apply([*messages, Message.of("system", _PLACEHOLDER), _GREETING])
        except InputError:
            return False

    def _check_options(self, options: Mapping[str, Any], tools: Sequence[Mapping[str, Any]]) -> None:
        for name in options:
            if not has_option(self.source, name):
                raise InputError(
                    f"The model's chat template has no option {name}, so it would do nothing. "
                    f"Remove harness.template_options.{name}.",
                    "harness",
                )
        if tools and not self.conventions.shows_tools and self.conventions.tool_format == "line":
            raise InputError(
                "The model's chat template does not show tools. Set harness.tool_format=line.", "harness"
            )


class RawTemplate(ChatTemplate):
    """No template: the model continues the opening, which may be a chat that was rendered beforehand."""

    def _template_source(self, tools: Sequence[Mapping[str, Any]]) -> str:
        return _with_any_bos(self.tokenizer, _RAW_TEMPLATE)

    def _escape(self, message: Message, *, in_opening: bool) -> str:
        return without_surrogates(message.text) if in_opening else super()._escape(message, in_opening=False)

    def _encode_mid_text(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)


def has_option(template: str, name: str) -> bool:
    return bool(re.search(rf"\b{re.escape(name)}\b", template))


def _with_any_bos(tokenizer: Any, template: str) -> str:
    adds_bos = tokenizer.encode("Hello")[0] == tokenizer.bos_token_id
    return "{{ bos_token }}" + template if adds_bos else template
