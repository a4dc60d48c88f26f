"""Compiling grammars with llguidance, which then gives each token's mask."""

import functools
import re
from typing import TYPE_CHECKING

from sapwood.chat.calls import CallFormat
from sapwood.chat.template import ChatTemplate
from sapwood.core.sampling import TokenMask
from sapwood.proxy.grammar.lark import LarkWriter
from sapwood.proxy.grammar.limits import unenforceable
from sapwood.proxy.grammar.replies import ReplyGrammar, reply_grammar
from sapwood.proxy.requests import MAX_ERROR_CHARACTERS, ApiError, ChatRequest

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

CACHED_GRAMMARS = 64
CACHED_MASKS = 1024  # most come again and again, and their turns then share one

_PLACE_IN_GRAMMAR = re.compile(r"^at \d+\(\d+\): |\n\s*\d+ \| .*", re.DOTALL)
_shared_mask = functools.lru_cache(CACHED_MASKS)(TokenMask)


class GrammarCompiler:
    """Compiles the grammars of requests to one model."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self._compiled = functools.lru_cache(CACHED_GRAMMARS)(self._compile)

    def grammar_of(self, request: ChatRequest, call_format: CallFormat) -> ReplyGrammar:
        """The request's grammar. If it cannot be enforced, this raises before anything is sampled."""
        lark = LarkWriter(self.template, self._tokenizer.is_special_token)
        grammar = reply_grammar(request, self.template, call_format, lark)
        self._compiled(grammar.after_reasoning)
        return grammar

    def matcher(self, lark: str) -> "LLMatcher":
        """A matcher at the start of the grammar."""
        return self._compiled(lark).deep_copy()

    @functools.cached_property
    def _tokenizer(self) -> "LLTokenizer":
        from llguidance.hf import from_tokenizer  # needs the extra

        try:
            return from_tokenizer(self.template.tokenizer, eos_token=sorted(self.template.stop_ids))
        except ValueError as error:
            problem = f"No call or JSON can be forced, as llguidance cannot read the tokenizer: {error}"
            raise ApiError(400, "unsupported_parameter", problem[:MAX_ERROR_CHARACTERS]) from None

    def _compile(self, lark: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits  # needs the extra

        matcher = LLMatcher(self._tokenizer, lark, log_level=0, limits=LLParserLimits(verbose_errors=False))
        next_mask(matcher)  # only this shows a schema that nothing fits
        return matcher


def next_mask(matcher: "LLMatcher") -> TokenMask:
    bits = matcher.compute_bitmask()
    if matcher.is_error():
        raise unenforceable(_PLACE_IN_GRAMMAR.sub("", matcher.get_error()).strip())
    return _shared_mask(bits)
