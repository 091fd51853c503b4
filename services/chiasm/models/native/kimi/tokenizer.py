"""Kimi's tiktoken vocabulary, as a tokenizer.json that the gateway and vLLM both load.

transformers' own conversion uses another split pattern, and some of its releases close the gaps
between the named special tokens, which moves their ids.
"""

import base64

from tokenizers import AddedToken

from chiasm.models.byte_level import tokenizer_from_ranks
from chiasm.models.checkpoint.files import Checkpoint
from chiasm.runtime.errors import StartupError

VOCABULARY_FILE = "tiktoken.model"
NUM_SPECIAL_IDS = 256

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
SPLIT_PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)


def build_tokenizer(checkpoint: Checkpoint) -> str:
    try:
        lines = (line.split() for line in checkpoint.read(VOCABULARY_FILE).splitlines() if line)
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
    except ValueError:
        raise StartupError(f"{VOCABULARY_FILE} of {checkpoint.name} is not a vocabulary") from None
    named = checkpoint.json("tokenizer_config.json")["added_tokens_decoder"]
    special_ids = range(len(ranks), len(ranks) + NUM_SPECIAL_IDS)
    if strays := [token_id for token_id in named if int(token_id) not in special_ids]:
        raise StartupError(
            f"{VOCABULARY_FILE} of {checkpoint.name} puts the special ids at {special_ids[0]} to "
            f"{special_ids[-1]}, but tokenizer_config.json names {strays[0]}"
        )
    specials = [
        named.get(str(token_id), {"content": f"<|reserved_token_{token_id}|>"})
        for token_id in special_ids
    ]
    tokenizer = tokenizer_from_ranks(ranks, SPLIT_PATTERN)
    tokenizer.add_tokens(
        [
            AddedToken(t["content"], special=t.get("special", True), normalized=False)
            for t in specials
        ]
    )
    return str(tokenizer.to_str())
