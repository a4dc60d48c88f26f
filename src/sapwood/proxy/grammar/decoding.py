"""Sampling a reply within a grammar. The turn keeps each token's mask, for the learner."""

from sapwood.chat.reasoning import is_thinking
from sapwood.core.sampling import FinishReason
from sapwood.harness.reply_builder import ReplyBuilder
from sapwood.proxy.grammar.compiler import GrammarCompiler, next_mask
from sapwood.proxy.grammar.replies import ReplyGrammar
from sapwood.proxy.reply_text import tokens_through
from sapwood.proxy.requests import ApiError

REASONING_CHUNK_TOKENS = 16  # sampled at a time. Those after the end of the reasoning are dropped.


class ConstrainedReply:
    """Extends a reply as its builder would, but within a grammar. Reasoning may come first, and is free.

    A token that the grammar leaves no choice about is inserted, so it is neither sampled nor trained.
    """

    def __init__(
        self, compiler: GrammarCompiler, grammar: ReplyGrammar, builder: ReplyBuilder, prefill: str
    ) -> None:
        self._compiler = compiler
        self._grammar = grammar
        self._builder = builder
        self._template = compiler.template
        self._style = self._template.conventions.reasoning
        # A template may open the reasoning, or close it, or leave both to the model.
        has_tags = self._style.open_tag in prefill or self._style.close_tag in prefill
        self._may_reason = self._style.close_tag in self._template.source and not has_tags
        self._begin(grammar.at_start if self._may_reason else grammar.without_reasoning)
        if is_thinking("", prefill):
            self._advance = self._sample_reasoning

    async def sample(self, max_tokens: int) -> FinishReason:
        ids = self._builder.ids
        end = len(ids) + max_tokens
        while len(ids) < end:
            await self._advance(end - len(ids))
            if ids and ids[-1] in self._template.stop_ids:
                return "stop"
        return "length"

    def _begin(self, lark: str) -> None:
        """Hold the tokens from here on to the grammar."""
        self._matcher = self._compiler.matcher(lark)
        self._start = len(self._builder.ids)
        self._advance = self._sample_in_grammar

    @property
    def _text_in_grammar(self) -> str:
        return self._template.decode(self._builder.ids[self._start :])

    async def _sample_in_grammar(self, max_tokens: int) -> None:
        builder = self._builder
        mask = next_mask(self._matcher)
        if self._matcher.is_stopped():
            has_calls = self._template.conventions.calls.read(self._text_in_grammar)
            builder.insert([self._template.end_of_calls if has_calls else self._template.end_of_turn])
            return
        if mask.only_token is not None:
            builder.insert([mask.only_token])
        elif not await builder.sample_within(mask) and not self._may_keep_unmasked():
            self._go_on_unmasked()
            return
        self._matcher.consume_token(builder.ids[-1])
        if self._may_reason and self._text_in_grammar.lstrip() == self._style.open_tag:
            self._advance = self._sample_reasoning
        elif any(opening in self._text_in_grammar for opening in self._grammar.open_calls):
            self._advance = self._sample_freely
        self._may_reason = self._is_opening_reasoning()

    async def _sample_freely(self, max_tokens: int) -> None:
        await self._builder.sample(max_tokens)

    async def _sample_reasoning(self, max_tokens: int) -> None:
        builder = self._builder
        decode = self._template.decode
        close_tag = self._style.close_tag
        closing = self._template.conventions.closing
        reason = await builder.sample(min(max_tokens, REASONING_CHUNK_TOKENS))
        reasoning, is_closed, _ = decode(builder.ids).partition(close_tag)
        if is_closed:
            closed = reasoning + closing[closing.index(close_tag) :]
            builder.truncate(tokens_through(builder.ids, decode, close_tag))
            if not closed.startswith(decode(builder.ids)):  # the tag's last token runs on into the answer
                builder.truncate(len(builder.ids) - 1)
            closing = closed[len(decode(builder.ids)) :]
        elif reason == "stop":  # it may not end its turn without the answer
            builder.truncate(len(builder.ids) - 1)
        else:
            return
        builder.insert(self._template.encode(closing)[: builder.room])
        self._may_reason = False
        self._begin(self._grammar.after_reasoning)

    def _is_opening_reasoning(self) -> bool:
        return self._may_reason and self._style.open_tag.startswith(self._text_in_grammar.lstrip())

    def _may_keep_unmasked(self) -> bool:
        """Whether an inference server, which takes no masks, has chosen to reason."""
        return self._is_opening_reasoning() and self._matcher.validate_tokens(self._builder.ids[-1:]) == 1

    def _go_on_unmasked(self) -> None:
        """An inference server drew the last token with no mask. It can still end a call that is begun."""
        begun = self._template.decode(self._builder.ids[self._start : -1]).strip()
        if self._grammar.has_schema or not (begun or self._may_reason):
            wanted = "A JSON schema" if self._grammar.has_schema else "A choice among these tools"
            problem = f"{wanted} needs Sapwood's own sampler. Leave sampler.server out of the recipe."
            raise ApiError(400, "unsupported_parameter", problem)
        if self._may_reason:  # it has chosen not to
            self._may_reason = False
            self._builder.truncate(0)
            self._begin(self._grammar.without_reasoning)
        else:
            self._advance = self._sample_freely
