"""Sampling a reply within a grammar. llguidance gives each token's mask, and the turn keeps it."""

import functools
import re
from typing import TYPE_CHECKING

from sapwood.chat.calls import CallFormat
from sapwood.chat.reasoning import CLOSE, FORCED_CLOSE, OPEN, is_thinking
from sapwood.chat.template import ChatTemplate
from sapwood.core.sampling import FinishReason, TokenMask
from sapwood.harness.reply_builder import ReplyBuilder
from sapwood.proxy.grammar import GrammarWriter, ReplyGrammar
from sapwood.proxy.reply_text import tokens_through
from sapwood.proxy.requests import MAX_ERROR_CHARACTERS, ApiError, ChatRequest

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_GRAMMAR_CHARACTERS = 200_000  # no other request is served while one is compiled
CACHED_GRAMMARS = 64
CACHED_MASKS = 1024  # most come again and again, and their turns then share one
REASONING_CHUNK_TOKENS = 16  # sampled at a time. Those after the end of the reasoning are dropped.

_PLACE_IN_GRAMMAR = re.compile(r"^at \d+\(\d+\): |\n\s*\d+ \| .*", re.DOTALL)
_shared_mask = functools.lru_cache(CACHED_MASKS)(TokenMask)


class ConstrainedReply:
    """Extends a reply as its builder would, but within a grammar. Reasoning may come first, and is free.

    A token that the grammar leaves no choice about is inserted, so it is neither sampled nor trained.
    """

    def __init__(
        self,
        grammar: ReplyGrammar,
        matcher: "LLMatcher",
        builder: ReplyBuilder,
        template: ChatTemplate,
        prefill: str,
    ) -> None:
        self._grammar = grammar
        self._matcher = matcher
        self._builder = builder
        self._template = template
        self._matched: list[int] = []
        self._reasoning_token = _token_that_opens_reasoning(template, prefill)
        self._advance = self._sample_reasoning if is_thinking(prefill) else self._sample_in_grammar

    async def sample(self, max_tokens: int) -> FinishReason:
        ids = self._builder.ids
        end = len(ids) + max_tokens
        while len(ids) < end:
            await self._advance(end - len(ids))
            if ids and ids[-1] in self._template.stop_ids:
                return "stop"
        return "length"

    async def _sample_freely(self, max_tokens: int) -> None:
        await self._builder.sample(max_tokens)

    async def _sample_reasoning(self, max_tokens: int) -> None:
        builder = self._builder
        decode = self._template.decode
        reason = await builder.sample(min(max_tokens, REASONING_CHUNK_TOKENS))
        if CLOSE in decode(builder.ids):
            builder.truncate(tokens_through(builder.ids, decode, CLOSE))
            self._close_reasoning()
        elif reason == "stop":  # it may not end its turn without the answer
            builder.truncate(len(builder.ids) - 1)
            self._insert_text(FORCED_CLOSE)
        else:
            return
        self._advance = self._sample_in_grammar

    def _close_reasoning(self) -> None:
        """End the tag with a blank line. Its last token is written anew if that runs on into the answer."""
        builder = self._builder
        text = self._template.decode(builder.ids)
        if text.endswith(CLOSE):
            self._insert_text("\n\n")
            return
        builder.truncate(len(builder.ids) - 1)
        closed = text[: text.index(CLOSE)] + CLOSE + "\n\n"
        self._insert_text(closed[len(self._template.decode(builder.ids)) :])

    async def _sample_in_grammar(self, _: int) -> None:
        builder = self._builder
        mask = _next_mask(self._matcher)
        if self._matcher.is_stopped():
            builder.insert([self._template.end_of_turn])
            return
        if self._reasoning_token is not None and not builder.ids:
            mask = mask.with_token(self._reasoning_token)

        if mask.only_token is not None:
            builder.insert([mask.only_token])
        elif not await builder.sample_within(mask):
            self._go_on_unmasked()
            return
        token = builder.ids[-1]
        if token == self._reasoning_token and len(builder.ids) == 1:
            self._advance = self._sample_reasoning
        elif token not in self._template.stop_ids:
            self._match(token)

    def _match(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._matched.append(token)
        if self._grammar.open_calls:
            text = self._template.decode(self._matched).removeprefix(self._template.reply_prefix)
            if text.startswith(self._grammar.open_calls):
                self._advance = self._sample_freely

    def _go_on_unmasked(self) -> None:
        """An inference server has drawn a token with no mask. It can still finish a call that is begun."""
        builder = self._builder
        is_choice_to_reason = self._reasoning_token is not None and len(builder.ids) == 1
        if self._grammar.has_schema or not (self._matched or is_choice_to_reason):
            wanted = "A JSON schema" if self._grammar.has_schema else "A choice among these tools"
            problem = f"{wanted} needs Sapwood's own sampler. Leave sampler.server out of the recipe."
            raise ApiError(400, "unsupported_parameter", problem)
        if self._matched:
            self._advance = self._sample_freely
        elif builder.ids == [self._reasoning_token]:
            self._advance = self._sample_reasoning
        else:
            builder.truncate(0)
            self._reasoning_token = None

    def _insert_text(self, text: str) -> None:
        self._builder.insert(self._template.encode(text)[: self._builder.room])


class GrammarCompiler:
    """Compiles the grammars of requests to one model."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._cached_matcher = functools.lru_cache(CACHED_GRAMMARS)(self._matcher)

    def constrain(
        self, request: ChatRequest, call_format: CallFormat, builder: ReplyBuilder, prefill: str
    ) -> ConstrainedReply:
        """Hold the builder's reply to what the request allows, or raise an `ApiError` if that cannot be."""
        grammar = GrammarWriter(self._template, call_format, self._tokenizer.is_special_token).write(request)
        if len(grammar.lark) > MAX_GRAMMAR_CHARACTERS:
            raise _unenforceable(f"it is over {MAX_GRAMMAR_CHARACTERS:,} characters long")
        matcher = self._cached_matcher(grammar.lark).deep_copy()
        return ConstrainedReply(grammar, matcher, builder, self._template, prefill)

    @functools.cached_property
    def _tokenizer(self) -> "LLTokenizer":
        from llguidance.hf import from_tokenizer  # needs the extra

        try:
            return from_tokenizer(self._template.tokenizer, eos_token=sorted(self._template.stop_ids))
        except ValueError as error:
            problem = (
                f"llguidance cannot read the model's tokenizer, so no call or JSON can be forced: {error}"
            )
            raise ApiError(400, "unsupported_parameter", problem[:MAX_ERROR_CHARACTERS]) from None

    def _matcher(self, lark: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits  # needs the extra

        matcher = LLMatcher(self._tokenizer, lark, log_level=0, limits=LLParserLimits(verbose_errors=False))
        _next_mask(matcher)  # refuses a schema that nothing fits, before any reasoning is sampled
        return matcher


def _next_mask(matcher: "LLMatcher") -> TokenMask:
    bits = matcher.compute_bitmask()
    if matcher.is_error():
        raise _unenforceable(_PLACE_IN_GRAMMAR.sub("", matcher.get_error()).strip())
    return _shared_mask(bits)


def _unenforceable(cause: str) -> ApiError:
    problem = f"The schema of the reply or of a tool cannot be enforced, so simplify it: {cause}"
    return ApiError(400, "invalid_json_schema", f"{problem[:MAX_ERROR_CHARACTERS]}.")


def _token_that_opens_reasoning(template: ChatTemplate, prefill: str) -> int | None:
    """The token with which the model may begin to reason, if its template leaves that to the model."""
    ids = template.encode(OPEN)
    is_left_to_model = CLOSE in template.source and OPEN not in prefill and CLOSE not in prefill
    return ids[0] if len(ids) == 1 and is_left_to_model else None
