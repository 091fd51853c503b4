"""What the families' tiny checkpoints share. They have real architectures and random weights."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from chiasm.models.checkpoint.shapes import Shapes

# Two heads of the real towers' size, 72, which some attention kernels refuse.
TOWER_WIDTH = 144
NUM_LAYERS = 2
TOWER = {
    "hidden_size": TOWER_WIDTH,
    "intermediate_size": 176,
    "num_attention_heads": 2,
    "num_hidden_layers": NUM_LAYERS,
}
NORMALISATION = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
WORDS = (
    "the a an and of to in is it that this what which who how why are was you your with for on "
    "image picture photo video frame describe see show colour animal cat dog red green blue "
    "user assistant system helpful tool function name answer question think true false null "
    "one two three first second next 你好 世界 图片 café naïve"
)


@dataclass(frozen=True)
class TinyModel:
    files: Mapping[str, object]  # text is written as it is, anything else as JSON
    shard: Callable[[str], int] | None = None  # each tensor's shard, from 1; None for one file
    dtype: str = "BF16"
    unused: Shapes = field(default_factory=dict)  # published, but no part of the model


def word_prefixes() -> list[bytes]:
    """Every prefix of the words, as tokens. Each adds one byte to an earlier token, so they are
    valid BPE merges."""
    spellings = [
        f"{space}{form}".encode()
        for word in WORDS.split()
        for form in (word, word.capitalize())
        for space in (" ", "")
    ]
    spellings += [b"\n\n", b'{"', b'":', b'",', b'"}', b"   "]
    return list(dict.fromkeys(s[:end] for s in spellings for end in range(2, len(s) + 1)))


def byte_ranks() -> dict[bytes, int]:
    tokens = [bytes([byte]) for byte in range(256)] + word_prefixes()
    return {token: rank for rank, token in enumerate(tokens)}


def padded_size(num_tokens: int) -> int:
    """Rounds up to a multiple of 64, since real vocabularies also end in unused ids."""
    return math.ceil(num_tokens / 64) * 64
