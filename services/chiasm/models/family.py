"""What the services know of a model. Nothing here needs torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from chiasm.models.checkpoint import Checkpoint
from chiasm.models.markup import ThoughtFormat, ToolFormat
from chiasm.models.media import MediaRules
from chiasm.models.shapes import Shapes
from chiasm.models.vision import Vision


def published_tokenizer(checkpoint: Checkpoint) -> str:
    return checkpoint.read("tokenizer.json").decode()


@dataclass(frozen=True)
class ChatFormat:
    placeholder: str  # the token that the template writes for an image
    placeholder_id: int  # according to config.json
    # The tokens that end a turn, besides the configuration's. A grammar ends with the first.
    end_tokens: tuple[str, ...] = ()
    end_texts: tuple[str, ...] = ()  # end markers that are plain text in the vocabulary
    control_tokens: tuple[str, ...] = ()  # those that the tokenizer does not mark as special
    video_marker: str | None = None  # what the template writes for a video, if it knows videos
    thought: ThoughtFormat | None = None
    tools: ToolFormat | None = None  # if the model was trained on tools
    tokenizer_file: str = "tokenizer.json"
    tokenizer_json: Callable[[Checkpoint], str] = published_tokenizer


@dataclass(frozen=True)
class Language:
    """The language model, as a text-only model that vLLM knows."""

    package: str  # its `language` module needs torch, and is imported on demand
    architecture: str
    config: Mapping[str, Any]  # its config.json
    tensors: Callable[[], Shapes] = field(repr=False)  # by their published names

    @property
    def width(self) -> int:
        return int(self.config["hidden_size"])

    @property
    def vocab_size(self) -> int:
        return int(self.config["vocab_size"])


@dataclass(frozen=True)
class Family:
    name: str
    media: MediaRules
    chat: ChatFormat
    vision: Vision[Any]
    language: Language
    unused_tensors: tuple[str, ...] = ()  # endings of names that a checkpoint may also hold

    @property
    def embedding_width(self) -> int:
        """Values in one row of an embedding, as it is cached and handed to the engine."""
        return self.vision.embedding_width or self.language.width
