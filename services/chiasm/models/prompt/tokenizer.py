"""A tokenizer for which no text that a client can write is a control token.

Each control token is renamed to a mark that holds a secret of this process. Trusted text (the
template, a layout) is marked before clients' text joins it, so a typed "<image>" stays seven
characters, and everything else is tokenised exactly as the original tokenizer does it.
"""

import json
import re
import secrets
from collections.abc import Iterable
from typing import Any

from tokenizers import Tokenizer

from chiasm.models.byte_level import from_byte_level
from chiasm.models.family import UNIT
from chiasm.runtime.errors import StartupError

SLICE_CHARS = 65536
MAX_CHARS_PER_TOKEN = 32  # on average over a text
BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class MarkingTokenizer:
    """Tokenises marked text. It is immutable, so threads may share it."""

    def __init__(self, tokenizer_json: str, control_tokens: Iterable[str] = ()) -> None:
        spec = json.loads(tokenizer_json)
        if spec["model"].get("type") not in ("BPE", "Unigram", "WordPiece"):
            raise StartupError("only BPE, Unigram and WordPiece tokenizers are supported")
        added = spec["added_tokens"]
        self.special_ids = frozenset(token["id"] for token in added if token["special"])
        self._bytes = _token_bytes(spec)
        secret, extra = secrets.randbits(128), set(control_tokens)
        self._marks = {
            token["content"]: f"<{secret}:{token['id']}>"
            for token in added
            if (token["special"] or token["content"] in extra) and token["content"].strip()
        }
        self._marks[UNIT] = f"<{secret}:unit>"
        self._unmarked = {mark: token for token, mark in self._marks.items()}
        longest_first = sorted(self._marks, key=len, reverse=True)
        self._control_token = re.compile("|".join(map(re.escape, longest_first)))
        self._mark = re.compile(rf"<{secret}:\w+>")
        _rename_tokens(spec, self._marks)
        self._tokenizer = Tokenizer.from_str(json.dumps(spec))
        self._tokenizer.add_special_tokens([self._marks[UNIT]])
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def mark(self, trusted: str) -> str:
        """Replaces the control tokens in trusted text with their marks, so they encode as such."""
        return self._control_token.sub(lambda match: self._marks[match[0]], trusted)

    def unmark(self, text: str) -> str:
        return self._mark.sub(lambda match: self._unmarked[match[0]], text)

    def unmarked_tokens(self, text: str) -> set[str]:
        """The control tokens that stand in the text as plain text."""
        return set(self._control_token.findall(text))

    def has_token(self, token: str) -> bool:
        return token in self._marks or self._tokenizer.token_to_id(token) is not None

    def control_id(self, token: str) -> int:
        return int(self._tokenizer.token_to_id(self._marks[token]))

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        # The batch call is the one that releases the GIL.
        (encoding,) = self._tokenizer.encode_batch_fast([text], False, add_special_tokens)
        return list(encoding.ids)

    def encode_pair(self, first: str, second: str) -> tuple[list[int], int]:
        """The ids, with the special tokens of a pair, and where the second text's type begins."""
        (encoding,) = self._tokenizer.encode_batch_fast([(first, second)])
        return list(encoding.ids), [*encoding.type_ids, 1].index(1)

    def cut(self, text: str, num_tokens: int, *, keep_end: bool = False) -> tuple[str, int]:
        """The text's start or end that has at most this many tokens, and how many it has."""
        room = num_tokens * MAX_CHARS_PER_TOKEN  # since tokenising a huge text takes gigabytes
        text = text[max(0, len(text) - room) :] if keep_end else text[:room]
        (encoding,) = self._tokenizer.encode_batch([text], add_special_tokens=False)
        if len(offsets := encoding.offsets) <= num_tokens:
            return text, len(offsets)
        if keep_end:
            return text[offsets[-num_tokens][0] :], num_tokens
        return text[: offsets[num_tokens - 1][1]], num_tokens

    def decode(self, token_ids: list[int]) -> str:
        known = [token_id for token_id in token_ids if token_id in self._bytes]  # not UNIT's
        return self.unmark(self._tokenizer.decode(known, skip_special_tokens=False))

    def surely_exceeds(self, text: str, num_tokens: int) -> bool:
        """Whether the text is far over `num_tokens`. It counts slice by slice and stops early,
        since tokenising a huge text takes gigabytes."""
        if len(text) <= max(SLICE_CHARS, 4 * num_tokens):
            return False
        count = 0
        for start in range(0, len(text), SLICE_CHARS):
            count += len(self.encode(text[start : start + SLICE_CHARS]))
            if count > 2 * num_tokens:  # the margin covers tokens that slicing has split
                return True
        return False

    def token_bytes(self, token_id: int) -> bytes:
        """A token's bytes, which are empty for the unused ids that pad a model's vocabulary."""
        return self._bytes.get(token_id, b"")


def _token_bytes(spec: dict[str, Any]) -> dict[int, bytes]:
    """Each token's raw bytes, for log-probabilities and for characters that span tokens."""
    byte_level = "ByteLevel" in json.dumps(spec["decoder"])
    convert = from_byte_level if byte_level else _from_sentencepiece
    added = {token["id"]: token["content"].encode() for token in spec["added_tokens"]}
    vocabulary = spec["model"]["vocab"]
    if spec["model"]["type"] == "Unigram":
        vocabulary = {token: i for i, (token, _) in enumerate(vocabulary)}
    return {i: convert(token) for token, i in vocabulary.items() if i not in added} | added


def _from_sentencepiece(token: str) -> bytes:
    if byte := BYTE_TOKEN.fullmatch(token):
        return bytes.fromhex(byte[1])
    return token.replace("▁", " ").encode()


def _rename_tokens(spec: dict[str, Any], names: dict[str, str]) -> None:
    """Renames tokens in a tokenizer.json, keeping their ids. Merges that involve the old names are
    dropped, so that no plain text merges into a control token."""
    model = spec["model"]
    for token in spec["added_tokens"]:
        token["content"] = names.get(token["content"], token["content"])
    if model["type"] == "Unigram":
        model["vocab"] = [(names.get(token, token), score) for token, score in model["vocab"]]
        return
    model["vocab"] = {names.get(token, token): i for token, i in model["vocab"].items()}
    if model["type"] == "BPE":
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
        model["merges"] = [(a, b) for a, b in pairs if names.keys().isdisjoint((a, b, a + b))]
    if model.get("unk_token"):
        model["unk_token"] = names.get(model["unk_token"], model["unk_token"])
