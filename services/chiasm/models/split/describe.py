"""Makes a model's profile, and the files from which gateways and preprocessors read it."""

import json
import logging
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from vllm.tokenizers import cached_tokenizer_from_config
from vllm.transformers_utils.chat_templates import get_chat_template_fallback_path

from chiasm.models.checkpoint.files import PROCESSOR_FILES, PROFILE, Checkpoint
from chiasm.models.generic.media import TILING_SWITCHES
from chiasm.models.generic.profile import GenericFamily, Parsers, Profile, load_generic
from chiasm.models.media import Kind
from chiasm.models.registry import known_family
from chiasm.models.split.config import check_kind
from chiasm.models.split.processor import Item, Processor
from chiasm.models.split.proof import PLAIN_TEMPLATE, NotProved, Proof, trial_shapes
from chiasm.runtime.digest import digest
from chiasm.runtime.host.machine import installed_version

log = logging.getLogger(__name__)

SHARED_FOLDER = "shared"  # within vLLM's
USUAL_SAMPLE_RATE = 16000
# The options of transformers' image processors that decide an image's number of tokens.
SIZE_OPTIONS = re.compile(
    "|".join(
        [r"(min|max)_(pixels|\w*(patches|patch|tiles|tokens|crops|nums))|size", *TILING_SWITCHES]
    )
)


@dataclass(frozen=True)
class Described:
    family: GenericFamily
    shared: Checkpoint  # the files to hand out
    processor: Processor | None  # None for a model that takes only text


def describe(checkpoint: Checkpoint, config: Any, parsers: Parsers | None = None) -> Described:
    """Takes the ModelConfig of a folder from `write_vllm_folder`. Raises if the model takes media,
    but no kind of it passes the proof."""
    check_kind(config)
    takes_media = config.is_multimodal_model and checkpoint.has_media_settings
    processor = Processor(config) if takes_media else None
    # After the processor, which may add tokens.
    tokenizer = processor.tokenizer if processor else cached_tokenizer_from_config(config)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"its {type(tokenizer).__name__} cannot be written as a tokenizer.json")
    tokenizer_json = tokenizer.backend_tokenizer.to_str()
    special_tokens = {k: v for k, v in tokenizer.special_tokens_map.items() if isinstance(v, str)}
    template, known = _template(checkpoint, config), known_family(checkpoint)

    added = {token: n for token, n in tokenizer.get_added_vocab().items() if token.strip()}
    profile = Profile(
        architecture=config.architectures[0],
        vocab_size=config.get_vocab_size(),
        generates=config.runner_type == "generate",
        control_tokens=sorted(token for token in added if token in template),
    )
    if processor:
        profile.options = _options(processor, config)
        profile.sample_rate = int(
            processor.info.data_parser.audio_resampler.target_sr or USUAL_SAMPLE_RATE
        )
        parts = (template or PLAIN_TEMPLATE, tokenizer_json, special_tokens, known)
        _prove_media(Proof(processor, profile, *parts), added)

    settings = [checkpoint.json(name, optional=True) for name in ("config.json", *PROCESSOR_FILES)]
    versions = [installed_version(name) for name in ("vllm", "transformers")]
    code = [path.read_bytes() for path in sorted(Path(config.model).glob("*.py"))]
    described = json.dumps([profile.model_dump(), settings, versions], sort_keys=True)
    profile.config_id = digest(described, *code).hex()
    profile.parsers = parsers or Parsers()

    shared = _share(
        Path(config.model, SHARED_FOLDER),
        checkpoint,
        {
            PROFILE: profile.model_dump_json(),
            "tokenizer.json": tokenizer_json,
            "tokenizer_config.json": json.dumps(
                checkpoint.json("tokenizer_config.json", optional=True) | special_tokens
            ),
            "chat_template.jinja": template,
        },
    )
    return Described(load_generic(shared, known), shared, processor)


def _prove_media(proof: Proof, added: dict[str, int]) -> None:
    profile, processor = proof.profile, proof.processor
    for kind in filter(processor.limits.__contains__, get_args(Kind)):
        try:
            modality = profile.media[kind] = proof.modality(kind)
        except NotProved as error:
            profile.refused[kind] = str(error)
            continue
        # A client must not be able to type the tokens of an item either.
        shape = trial_shapes(kind, profile.sample_rate)[0]
        splice = processor.process(Item.blank(shape), modality).layout.units[0].splice
        used = {run.token_id for run in splice.runs} if splice else set()
        own = {token for token, n in added.items() if n in used or token in modality.marker}
        profile.control_tokens = sorted({*profile.control_tokens, *own})
    problems = [f"{kind}: {problem}" for kind, problem in profile.refused.items()]
    if not profile.media:
        raise NotProved(
            f"it cannot be split ({'; '.join(problems) or 'its kind of media is unknown'})"
        )
    profile.kinds_mix = len(profile.media) < 2 or proof.kinds_mix()
    for problem in problems:
        log.warning("requests with this kind of media are refused. %s", problem)


def _template(checkpoint: Checkpoint, config: Any) -> str:
    """The checkpoint's, or else vLLM's for such models. Empty if there is neither."""
    if template := checkpoint.chat_template():
        return template
    path = get_chat_template_fallback_path(config.hf_config.model_type, checkpoint.name)
    return path.read_text(encoding="utf-8") if path else ""


def _options(processor: Processor, config: Any) -> dict[str, Any]:
    """The processor's options for an image's size, and all that the operator has set."""
    options = {}
    with suppress(AttributeError, KeyError, TypeError, ValueError):  # a processor of another make
        images = processor.info.get_hf_processor().image_processor
        saved = images.to_dict()
        if "min_pixels" in images.valid_kwargs.__annotations__:  # other names for the size's areas
            areas = saved["size"]
            saved |= {"min_pixels": areas["shortest_edge"], "max_pixels": areas["longest_edge"]}
        for name in filter(SIZE_OPTIONS.fullmatch, images.valid_kwargs.__annotations__):
            # A tower that takes one size of tile takes no other.
            is_fixed = name == "size" and "height" in (saved.get(name) or {})
            if isinstance(saved.get(name), int | dict) and not is_fixed:
                options[name] = saved[name]
    return options | dict(config.get_multimodal_config().mm_processor_kwargs or {})


def _share(folder: Path, checkpoint: Checkpoint, written: dict[str, str]) -> Checkpoint:
    folder.mkdir()
    for name, content in written.items():
        (folder / name).write_text(content, encoding="utf-8")
    for path in checkpoint.shared_files():
        if path.name not in written:
            (folder / path.name).symlink_to(path)
    shared = Checkpoint(str(folder))
    shared.name = checkpoint.name
    return shared
