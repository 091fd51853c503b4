"""What the services know of a model. Nothing here needs torch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from chiasm.models.checkpoint.files import Checkpoint
from chiasm.models.checkpoint.shapes import Shapes
from chiasm.models.markup import ReasoningFormat, ToolFormat
from chiasm.models.media import MediaRules, TunedRules
from chiasm.models.vision import Vision
from chiasm.wire.types import TensorSpec, UnitShape

# The placeholder of a model whose template has markers. No vocabulary holds it.
UNIT = "<|chiasm_unit|>"
# Parts of the names of layers on which vLLM would not apply a LoRA adapter. It folds the second
# into the attention as it loads.
UNADAPTABLE = ("conv1d", "kv_b_proj")

# For a language model that is published under "language_model.", and that transformers has moved.
LLAVA_PREFIXES = {"language_model.": "", "model.language_model.": "model.", "lm_head.": "lm_head."}


def published_tokenizer(checkpoint: Checkpoint) -> str:
    return checkpoint.read("tokenizer.json").decode()


@dataclass(frozen=True)
class ChatFormat:
    placeholder: str  # the token that stands for an item in a rendered prompt
    placeholder_id: int | None  # according to config.json; None for UNIT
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
    # With vLLM's towers: the text that its processor replaces, for each kind of media.
    markers: Mapping[str, str] | None = None
    # The names of vLLM's parsers, if the decoders read answers with them.
    tool_parser: str = ""
    reasoning_parser: str = ""


@dataclass(frozen=True)
class Language:
    """A tuned family's language model."""

    architecture: str  # the class that vLLM runs
    config: Mapping[str, Any]  # the text_config in config.json
    tensors: Callable[[], Shapes] = field(repr=False)  # by their published names
    other_layouts: Sequence[Callable[[], Shapes]] = field(default=(), repr=False)  # also loadable
    # How its layers' names begin in checkpoints and adapters, and one spelling for them all.
    prefixes: Mapping[str, str] = field(default_factory=dict)
    unadaptable: tuple[str, ...] = UNADAPTABLE
    # What vLLM gets in place of config.json, if it cannot take that as it is.
    engine_config: Mapping[str, Any] | None = None
    converter: str = ""  # a module, whose `convert` changes tensors that vLLM would not load
    grid_scale: int = 0  # if a picture's tokens have rows and columns: patches on a token's side

    def short_name(self, name: str) -> str | None:
        """A tensor's name by `prefixes`, or None if it is outside the language model."""
        for published, own in self.prefixes.items():
            if name.startswith(published):
                return own + name.removeprefix(published)
        return None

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


@dataclass(frozen=True)
class Family(ABC):
    name: str
    media: MediaRules
    chat: ChatFormat

    @property
    def takes_media(self) -> bool:
        return bool(self.media.kinds)

    @property
    @abstractmethod
    def vocab_size(self) -> int: ...

    @abstractmethod
    def embedding_spec(self, shape: UnitShape, dtype: str) -> TensorSpec: ...


@dataclass(frozen=True)
class NativeFamily(Family):
    """A family with a tuned path: our own preprocessing and our own tower."""

    media: TunedRules
    vision: Vision[Any]
    language: Language
    unused_tensors: tuple[str, ...] = ()  # endings of names that a checkpoint may also hold
    unused_prefixes: tuple[str, ...] = ()  # and beginnings

    @property
    def embedding_width(self) -> int:
        """Values in one row of an embedding, as it is cached and handed to the engine."""
        return self.vision.embedding_width or self.language.width

    @property
    def vocab_size(self) -> int:
        return int(self.language.config["vocab_size"])

    def embedding_spec(self, shape: UnitShape, dtype: str) -> TensorSpec:
        return TensorSpec(shape.num_rows, self.embedding_width, dtype)
