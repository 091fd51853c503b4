"""What the services know of a model. Nothing here needs torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from chiasm.models.checkpoint.files import Checkpoint
from chiasm.models.checkpoint.shapes import Shapes
from chiasm.models.markup import ReasoningFormat, ToolFormat
from chiasm.models.media import MediaRules
from chiasm.models.vision import Vision

# For a language model that is published under "language_model.", and that transformers has moved.
LLAVA_PREFIXES = {"language_model.": "", "model.language_model.": "model.", "lm_head.": "lm_head."}


def published_tokenizer(checkpoint: Checkpoint) -> str:
    return checkpoint.read("tokenizer.json").decode()


@dataclass(frozen=True)
class ChatFormat:
    placeholder: str  # the token that the template writes for an image
    placeholder_id: int  # according to config.json
    # The tokens that end a turn, besides the configuration's. A grammar ends with the first.
    end_tokens: tuple[str, ...] = ()
    end_texts: tuple[str, ...] = ()  # end markers that are plain text in the vocabulary
    text_markers: tuple[str, ...] = ()  # all such markers of turns, which no client may forge
    control_tokens: tuple[str, ...] = ()  # those that the tokenizer does not mark as special
    video_markers: tuple[str, ...] = ()  # what a template may write for a video, the longest first
    reasoning: ReasoningFormat | None = None
    tools: ToolFormat | None = None  # if the model was trained on tools
    tokenizer_file: str = "tokenizer.json"
    tokenizer_json: Callable[[Checkpoint], str] = published_tokenizer
    video_placeholder_id: int | None = None  # if a clip's rows have a placeholder of their own
    # For a template that takes `reasoning_effort`: its level for each of the API's.
    efforts: Mapping[str, str] = field(default_factory=dict)
    one_system_turn: bool = False  # the template drops or refuses any but a first one


@dataclass(frozen=True)
class Language:
    """The language model, as a text-only model that vLLM knows."""

    package: str  # its `language` module needs torch, and is imported on demand
    architecture: str  # a name that vLLM has registered, or MODULE:CLASS among its models
    config: Mapping[str, Any]  # its config.json
    tensors: Callable[[], Shapes] = field(repr=False)  # by their published names
    other_layouts: Sequence[Callable[[], Shapes]] = field(default=(), repr=False)  # also loadable
    # How its layers' names begin in checkpoints and adapters, and how those begin in the engine.
    prefixes: Mapping[str, str] = field(default_factory=dict)
    # Parts of the names of layers on which vLLM would not apply a LoRA adapter.
    unadaptable: tuple[str, ...] = ("conv1d",)

    def engine_name(self, name: str) -> str | None:
        """A tensor's name in the engine, or None if it is outside the language model."""
        for published, own in self.prefixes.items():
            if name.startswith(published):
                return own + name.removeprefix(published)
        return None

    @property
    def has_grid_positions(self) -> bool:
        """Whether a picture's tokens are numbered by row and column (M-RoPE)."""
        rope = self.config.get("rope_parameters") or self.config.get("rope_scaling") or {}
        return "mrope_section" in rope

    @property
    def num_linear_layers(self) -> int:
        """Layers that keep a state of fixed size in place of keys and values."""
        return list(self.config.get("layer_types") or ()).count("linear_attention")

    @property
    def num_experts(self) -> int:
        """The number of experts in one layer, which is 0 for a dense model."""
        names = ("n_routed_experts", "num_experts", "num_local_experts")
        return int(next(filter(None, map(self.config.get, names)), 0))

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
    unused_prefixes: tuple[str, ...] = ()  # and beginnings

    @property
    def embedding_width(self) -> int:
        """Values in one row of an embedding, as it is cached and handed to the engine."""
        return self.vision.embedding_width or self.language.width
