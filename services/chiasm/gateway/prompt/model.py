"""What the gateway knows of the model: everything but its weights."""

from dataclasses import dataclass

from chiasm.gateway.prompt.generation_defaults import load_generation_defaults
from chiasm.gateway.settings import GatewayOptions
from chiasm.models import identity
from chiasm.models.checkpoint.files import Checkpoint
from chiasm.models.family import Family
from chiasm.models.markup import ReasoningFormat
from chiasm.models.prompt.score_template import ScoreTemplate, is_score_template
from chiasm.models.prompt.template import ChatTemplate, read_template
from chiasm.models.prompt.tokenizer import MarkingTokenizer
from chiasm.models.registry import REASONING_FORMATS, load_family
from chiasm.models.vocabulary import load_vocabulary
from chiasm.runtime.errors import InvalidRequest, StartupError

SAMPLING_DEFAULTS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)
THINKING_SWITCHES = ("thinking", "enable_thinking")  # as templates name them


@dataclass(frozen=True)
class ServedModel:
    names: list[str]
    family: Family
    tokenizer: MarkingTokenizer
    template: ChatTemplate
    reasoning: ReasoningFormat | None
    sampling_defaults: dict[str, float]
    config_id: str
    tokenizer_id: str
    options: GatewayOptions
    max_new_tokens: int | None = None
    labels_pages: bool = True
    score_template: ScoreTemplate | None = None
    adapters: tuple[str, ...] = ()  # the LoRA adapters that the decoders report
    knows_all_adapters: bool = True  # false while a decoder that is down may have others

    @classmethod
    def load(cls, options: GatewayOptions, checkpoint: Checkpoint | None = None) -> "ServedModel":
        checkpoint = checkpoint or Checkpoint(options.model, options.revision)
        family = load_family(checkpoint)
        vocabulary = load_vocabulary(checkpoint, family)
        chat = family.chat
        tokenizer = MarkingTokenizer(
            vocabulary.tokenizer_json, (chat.placeholder, *chat.control_tokens)
        )
        template, score_template = read_template(checkpoint, options.chat_template), None
        if is_score_template(template):
            score_template = ScoreTemplate(template, tokenizer, vocabulary.special_tokens)
            template = read_template(checkpoint)  # which tells what goes around an image
        defaults = load_generation_defaults(checkpoint, options)
        formats = {"auto": chat.reasoning, "none": None, **REASONING_FORMATS}
        if chat.reasoning_parser:
            formats[chat.reasoning_parser] = chat.reasoning
        if options.reasoning_parser not in formats:
            raise StartupError(
                f"--reasoning-parser must be one of {', '.join(formats)}, or the decoders' own"
            )
        model = cls(
            names=options.served_model_name or [options.model],
            family=family,
            tokenizer=tokenizer,
            template=ChatTemplate(template, chat, tokenizer, vocabulary.special_tokens),
            reasoning=formats[options.reasoning_parser],
            sampling_defaults=defaults.model_dump(
                include=set(SAMPLING_DEFAULTS), exclude_none=True
            ),
            config_id=identity.config_id(family),
            tokenizer_id=identity.tokenizer_id(checkpoint, family),
            options=options,
            max_new_tokens=defaults.max_new_tokens,
            labels_pages=_labels_pages(options, family, tokenizer),
            score_template=score_template,
        )
        model._check_request_defaults()
        return model

    @property
    def decoders_split_reasoning(self) -> bool:
        """Whether they run a reasoning parser of vLLM's, and no other was chosen here."""
        parser = self.family.chat.reasoning_parser
        return bool(parser) and self.options.reasoning_parser in ("auto", parser)

    def _check_request_defaults(self) -> None:
        """Checks the flags' defaults at start-up. A bad one would give every request a 400."""
        try:
            self.family.media.with_options(self.options.mm_processor_kwargs)
        except InvalidRequest as error:
            raise StartupError(f"--mm-processor-kwargs: {error.message}") from None
        for name, value in self.options.default_chat_template_kwargs.items():
            if name in self.template.reserved_names:
                raise StartupError(f"--default-chat-template-kwargs cannot set {name}")
            if name in THINKING_SWITCHES and not isinstance(value, bool):
                raise StartupError(f"--default-chat-template-kwargs: {name} must be true or false")


def _labels_pages(options: GatewayOptions, family: Family, tokenizer: MarkingTokenizer) -> bool:
    """OCR models, such as Docling's, were trained on one prompt, and would misread any other."""
    has_fixed_prompt = "ocr" in family.name.lower() or tokenizer.has_token("<doctag>")
    return not has_fixed_prompt if options.label_pages == "auto" else options.label_pages == "on"
