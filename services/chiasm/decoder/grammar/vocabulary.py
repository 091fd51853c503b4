"""A model's vocabulary, as llguidance sees it."""

from collections.abc import Sequence
from dataclasses import dataclass

from llguidance import LLTokenizer, TokenizerWrapper


@dataclass
class _Tokens:
    """The tokenizer interface that llguidance's TokenizerWrapper expects."""

    tokens: list[bytes]
    special_token_ids: Sequence[int]
    eos_token_id: int
    original: LLTokenizer
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        return self.original.tokenize_bytes(text)


def grammar_tokenizer(tokenizer_json: str, size: int, end_token_ids: Sequence[int]) -> LLTokenizer:
    """A tokenizer in which markers such as </think> are plain text, as in the gateway's parsers.

    If they were special tokens, a model could spell one out in pieces, and the grammar and the
    parsers would disagree on where the answer begins.
    """
    original = LLTokenizer(tokenizer_json, slices=[])
    known = min(size, original.vocab_size)
    tokens = [original.decode_bytes([token]) for token in range(known)] + [b""] * (size - known)
    ends = [token for token in end_token_ids if token < size]
    return LLTokenizer(TokenizerWrapper(_Tokens(tokens, ends, ends[0], original)), eos_token=ends)
