"""A tokenizer and its chat template, as the few operations that a transcript needs."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jinja2

from sapwood.chat.controls import BREAK, Controls
from sapwood.chat.images import ImageMarks, tokenizer_of
from sapwood.chat.reasoning import CLOSE, OPEN
from sapwood.core.errors import InputError
from sapwood.core.message import Message, images_in

_STAND_IN = "\ufdd1reply\ufdd1"
_CUT_MARKER = "\n[... {} tokens cut ...]\n"
_REMEMBERED = 256  # the episodes of a group say and see much the same
_SURROGATES = re.compile("[\ud800-\udfff]")

# For a base model, which has no template of its own.
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}\n\n{% endfor %}"
    "{{ 'assistant:\\n' if add_generation_prompt }}"
)


class ChatTemplate:
    def __init__(
        self,
        processor: Any,
        *,
        options: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] = (),
        stop_ids: Iterable[int] = (),
    ) -> None:
        self._processor = processor
        self.tokenizer = tokenizer = tokenizer_of(processor)
        self._marks = None if tokenizer is processor else ImageMarks(processor)
        self._rendered = functools.lru_cache(_REMEMBERED)(self._render)
        self._encoded = functools.lru_cache(_REMEMBERED)(self._encode_mid_text)
        self._options = dict(options or {}) | ({"tools": list(tools)} if tools else {})
        if tokenizer.chat_template:
            self.source: str = tokenizer.get_chat_template(tools=list(tools) or None)
        else:
            adds_bos = tokenizer.encode("Hello")[0] == tokenizer.bos_token_id
            self.source = "{{ bos_token }}" * adds_bos + PLAIN_TEMPLATE
        self._controls = Controls(tokenizer, self.source)
        self._anchor: str = tokenizer.eos_token or ""
        self._takes_system = self._shows_system_messages()
        self._check_options(options or {}, tools)

        # Many models end a turn with a token that their generation settings do not list.
        greeting = [Message.of("user", "Hello")]
        terminator = self.encode(self.text_after_reply(greeting, greeting).lstrip())[:1]
        self.end_of_turn: int = next(
            iter(set(terminator) & self._controls.special_ids), tokenizer.eos_token_id
        )
        self.stop_ids = frozenset({*stop_ids, tokenizer.eos_token_id, self.end_of_turn} - {None})
        # Some templates end the prompt at "Assistant:", and write the space after it with the reply.
        before = self.render([*greeting, Message.of("assistant", _STAND_IN), *greeting]).partition(_STAND_IN)[
            0
        ]
        self.reply_lead = " " * (before == self.render(greeting) + " ")

    def with_tools(self, tools: Sequence[Mapping[str, Any]]) -> "ChatTemplate":
        options = {name: value for name, value in self._options.items() if name != "tools"}
        return ChatTemplate(self._processor, options=options, tools=tools, stop_ids=self.stop_ids)

    def render(self, messages: Sequence[Message]) -> str:
        """The text that the model sees before its next reply."""
        return self._rendered(tuple(messages))

    def text_after_reply(self, before: Sequence[Message], after: Sequence[Message]) -> str:
        """What the template puts between a reply and the next one, rendered in context."""
        text = self.render([*before, Message.of("assistant", _STAND_IN), *after])
        if _STAND_IN not in text:
            raise InputError(
                "The chat template leaves the model's replies out. Use the model's own template.", "harness"
            )
        return text.rpartition(_STAND_IN)[2]

    def encode(self, text: str) -> list[int]:
        """The ids of rendered text. Only the template's own control tokens become control tokens."""
        return self._marks.encode(text, self._encode) if self._marks else self._encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def encode_reply(self, text: str) -> list[int]:
        """A reply that we offer the model, as it would end it."""
        text = self._controls.escape(_SURROGATES.sub("\ufffd", text), keep=self._controls.tags)
        return [*self._encode(self.reply_lead + text), self.end_of_turn]

    def count(self, text: str) -> int:
        return len(self._encode_as_text(_SURROGATES.sub("\ufffd", text)))

    def shorten(self, text: str, max_tokens: int) -> str:
        """`text` within about `max_tokens`, keeping both ends and marking the cut."""
        text = _SURROGATES.sub("\ufffd", text)
        if len(text.encode()) <= max_tokens:
            return text
        ids = self._encode_as_text(text)
        if len(ids) <= max_tokens:
            return text
        end = max(1, (max_tokens - len(self._encode_as_text(_CUT_MARKER.format(len(ids))))) // 2)
        return self.decode(ids[:end]) + _CUT_MARKER.format(len(ids) - 2 * end) + self.decode(ids[-end:])

    def _encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for index, piece in enumerate(self._controls.split(text)):
            if index % 2:
                ids += self._spell(piece.replace(BREAK, ""))
            elif piece:
                ids += self._encoded(piece)
        return ids

    def _spell(self, control: str) -> list[int]:
        """The ordinary tokens that spell a control token."""
        if control not in self._controls.tags:
            return self._encode_splitting_special(control)
        # No option makes a tokenizer split a token that is not special, so it never sees this one whole.
        return [*self._encoded(control[0]), *self._encode(self._controls.escape(control[1:]))]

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
        said, opening = list[Message](), True
        for message in messages:
            opening = opening and message.speaker in ("system", "user")
            said.append(message.with_text(self._escape(message, opening=opening)))
        if not self._takes_system and said[0].speaker == "system":
            system, first = said[:2]
            said[:2] = [Message.of(first.speaker, f"{system.text}\n\n{first.text}", images_in(said[:2]))]
        return self._apply(said)

    def _escape(self, message: Message, *, opening: bool) -> str:
        """Instructions may name the tags, and a task may ask for reasoning in them. Results may not."""
        if message.speaker == "assistant":
            return message.text
        text = _SURROGATES.sub("\ufffd", message.text)
        if message.speaker == "system":
            return self._controls.escape(text, keep=self._controls.tags)
        return self._controls.escape(text, keep=self._controls.tags & {OPEN, CLOSE} if opening else ())

    def _apply(self, messages: Sequence[Message], without: str | None = None) -> str:
        marks = self._marks
        dicts = [
            {"role": one.speaker, "content": marks.content(one.text, one.images) if marks else one.text}
            for one in messages
        ]
        options = {name: value for name, value in self._options.items() if name != without}
        try:
            text = self.tokenizer.apply_chat_template(
                dicts, chat_template=self.source, add_generation_prompt=True, tokenize=False, **options
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise InputError(
                f"The model's chat template refused the conversation: {error}. "
                "Check harness.tool_format and harness.template_options.",
                "harness",
            ) from None
        return marks.marked(text, images_in(messages)) if marks else text

    def _shows_system_messages(self) -> bool:
        try:
            return _STAND_IN in self._apply([Message.of("system", _STAND_IN), Message.of("user", "Hello")])
        except InputError:
            return False

    def _check_options(self, options: Mapping[str, Any], tools: Sequence[Mapping[str, Any]]) -> None:
        for name in options:
            if not re.search(rf"\b{re.escape(name)}\b", self.source):
                raise InputError(
                    f"The model's chat template has no option {name}, so it would do nothing. "
                    f"Remove harness.template_options.{name}.",
                    "harness",
                )
        hello = [Message.of("user", "Hello")]
        if tools and self._apply(hello) == self._apply(hello, without="tools"):
            raise InputError(
                "The model's chat template does not show tools. Set harness.tool_format=line.", "harness"
            )
