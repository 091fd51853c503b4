"""What the gateway knows of the model: everything but its weights."""

from dataclasses import dataclass

from chiasm.errors import StartupError
from chiasm.gateway.prompt.template import ChatTemplate, read_template
from chiasm.gateway.prompt.tokenizer import MarkingTokenizer
from chiasm.gateway.settings import GatewayOptions
from chiasm.models import identity
from chiasm.models.checkpoint import Checkpoint
from chiasm.models.family import Family
from chiasm.models.markup import ThoughtFormat
from chiasm.models.registry import THOUGHT_FORMATS, load_family
from chiasm.models.vocabulary import load_vocabulary

SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class ServedModel:
    names: list[str]
    family: Family
    tokenizer: MarkingTokenizer
    template: ChatTemplate
    thought: ThoughtFormat | None
    sampling_defaults: dict[str, float]
    config_id: str
    tokenizer_id: str
    options: GatewayOptions

    @classmethod
    def load(cls, options: GatewayOptions) -> "ServedModel":
        checkpoint = Checkpoint(options.model, options.revision)
        family = load_family(checkpoint)
        vocabulary = load_vocabulary(checkpoint, family)
        chat = family.chat
        tokenizer = MarkingTokenizer(
            vocabulary.tokenizer_json, (chat.placeholder, *chat.control_tokens)
        )
        template = read_template(checkpoint)
        generation = checkpoint.json("generation_config.json", optional=True)
        defaults = {k: generation[k] for k in SAMPLING_DEFAULTS if generation.get(k) is not None}
        if generation.get("do_sample") is False:
            defaults["temperature"] = 0
        thoughts = {"auto": chat.thought, "none": None, **THOUGHT_FORMATS}
        if options.reasoning_parser not in thoughts:
            raise StartupError(f"--reasoning-parser must be one of {', '.join(thoughts)}")
        return cls(
            names=options.served_model_name or [options.model],
            family=family,
            tokenizer=tokenizer,
            template=ChatTemplate(template, chat, tokenizer, vocabulary.special_tokens),
            thought=thoughts[options.reasoning_parser],
            sampling_defaults=defaults,
            config_id=identity.config_id(family),
            tokenizer_id=identity.tokenizer_id(checkpoint, family),
            options=options,
        )
