"""Byte-level BPE, whose vocabularies spell each byte as one printable character."""

from collections.abc import Mapping

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_TO_CHARACTER = {byte: 256 + index for index, byte in enumerate(_OTHERS)}
_TO_BYTE = {character: byte for byte, character in _TO_CHARACTER.items()}


def to_byte_level(data: bytes) -> str:
    return data.decode("latin-1").translate(_TO_CHARACTER)


def from_byte_level(token: str) -> bytes:
    return token.translate(_TO_BYTE).encode("latin-1")


def tokenizer_from_ranks(ranks: Mapping[bytes, int], split_pattern: str) -> Tokenizer:
    """tiktoken's kind of BPE: any two neighbours may merge, lowest-ranked result first."""
    vocabulary = {
        to_byte_level(token): ranks[token] for token in sorted(ranks, key=ranks.__getitem__)
    }
    merges = [
        (token[:cut], token[cut:])
        for token in vocabulary
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(split_pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
