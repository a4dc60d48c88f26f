"""A reply's reasoning, in each family's style.

Some templates open the reasoning themselves, so a reply may only close it. `prefill` is what the template
wrote just before the reply.
"""

from dataclasses import dataclass

from sapwood.chat import channels

OPEN = "<think>"
CLOSE = "</think>"


@dataclass(frozen=True)
class ReasoningStyle:
    """Reasoning between two tags, before the answer."""

    open_tag: str
    close_tag: str
    label: str = ""  # between the first tag and the reasoning
    closing: str = ""  # the second tag with the spacing around it

    @property
    def opening(self) -> str:
        return self.open_tag + self.label

    @property
    def tags(self) -> frozenset[str]:
        """The control tokens that a prompt may name, to ask for reasoning."""
        return frozenset({self.open_tag, self.close_tag})

    def begins(self, text: str) -> bool:
        return text.lstrip().startswith(self.open_tag)

    def is_in(self, text: str) -> bool:
        return self.begins(text) or self.close_tag in text

    def is_open(self, text: str) -> bool:
        """Whether the text ends inside its reasoning."""
        return text.rfind(self.open_tag) > text.rfind(self.close_tag)

    def split(self, text: str) -> tuple[str, str]:
        """The reasoning and the answer."""
        if not self.is_in(text):
            return "", text
        reasoning, _, answer = text.partition(self.close_tag)
        if self.begins(reasoning):
            reasoning = reasoning.lstrip().removeprefix(self.open_tag).removeprefix(self.label.strip())
        return reasoning.strip(), answer.lstrip("\n")

    def after_reasoning(self, answer: str) -> str:
        """An answer as it stands in a reply."""
        return answer

    def write(self, reasoning: str, answer: str) -> str:
        return self.opening + reasoning + self.closing + self.after_reasoning(answer)


class ChannelStyle(ReasoningStyle):
    """Reasoning on the analysis channel. An answer is bare text, but calls keep their headers."""

    @property
    def tags(self) -> frozenset[str]:
        return frozenset()  # these also end the prompt's own messages

    def begins(self, text: str) -> bool:
        return channels.has_channels(text)

    def is_in(self, text: str) -> bool:
        return self.begins(text)

    def is_open(self, text: str) -> bool:
        messages = channels.read_messages(text)
        return bool(messages) and messages[-1].is_reasoning and messages[-1].body is not None

    def split(self, text: str) -> tuple[str, str]:
        messages = channels.read_messages(text)
        if not messages:
            return "", text
        reasoning = channels.join_bodies(message for message in messages if message.is_reasoning).strip()
        others = [message for message in messages if not message.is_reasoning]
        has_calls = any(message.recipient is not None for message in others)
        return reasoning, channels.write_messages(others) if has_calls else channels.join_bodies(others)

    def after_reasoning(self, answer: str) -> str:
        return answer if self.begins(answer) else channels.on_channel("final", answer)


THINK = ReasoningStyle(OPEN, CLOSE, "\n", f"\n{CLOSE}\n\n")
GEMMA = ReasoningStyle("<|channel>", "<channel|>", "thought\n", "\n<channel|>")
MISTRAL = ReasoningStyle("[THINK]", "[/THINK]", "", "[/THINK]")
HARMONY = ChannelStyle(f"{channels.CHANNEL}analysis", channels.END, channels.MESSAGE, channels.NEXT_MESSAGE)
_OTHER_STYLES = (HARMONY, GEMMA, MISTRAL)


def style_of_template(source: str) -> ReasoningStyle:
    return next((style for style in _OTHER_STYLES if style.open_tag in source), THINK)


def is_thinking(reply: str, prefill: str = "") -> bool:
    """Whether the reply ends inside its reasoning."""
    style, text = _with_opening(reply, prefill)
    return style.is_open(text) or THINK.is_open(prefill + reply)


def split_reasoning(reply: str, prefill: str = "") -> tuple[str, str]:
    """A reply's reasoning and its answer. Only its beginning decides, so a stream never takes text back."""
    style, text = _with_opening(reply, prefill)
    return style.split(text) if style.begins(text) else ("", reply)


def without_reasoning(reply: str, prefill: str = "") -> str:
    """The answer that follows a reply's reasoning."""
    style, text = _with_opening(reply, prefill)
    if style is not THINK:
        _, reply = style.split(text)
    # A model of any family writes these tags if its task asks for them.
    if THINK.is_open(prefill + reply):
        return ""
    _, closed, answer = reply.rpartition(CLOSE)
    return answer.lstrip("\n") if closed else reply


def style_of_reply(reply: str) -> ReasoningStyle:
    """The style of a whole reply, for which the prefill is no longer known."""
    return next((style for style in _OTHER_STYLES if style.is_in(reply)), THINK)


def _with_opening(reply: str, prefill: str) -> tuple[ReasoningStyle, str]:
    """The style of a reply, and the reply with the tag that the template opened for it, if it did.

    Only the beginning counts, so that an answer can mention the tags of another family.
    """
    for style in _OTHER_STYLES:
        if style.begins(prefill) and style.is_open(prefill):
            return style, style.opening + reply
        if style.begins(reply):
            return style, reply
    return THINK, OPEN + reply if THINK.is_open(prefill) else reply
