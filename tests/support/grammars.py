"""Whether a grammar lets a model write a text, by the library that the engine uses."""

from llguidance import LLMatcher

from chiasm.decoder.grammar.lark import BYTES, translate


def accepts(lark, text):
    matcher, data = LLMatcher(BYTES, lark, log_level=0), list(text.encode())
    return matcher.try_consume_tokens(data) == len(data) and matcher.is_accepting()


def allows(stack, text):
    """By the grammar of a scripted stack's latest request."""
    return accepts(translate(stack.decoder.starts[-1].sampling.structural_tag).lark, text)
