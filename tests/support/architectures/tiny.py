"""Writes a tiny checkpoint of an architecture, from transformers' defaults and with no download.

It has random weights, the real processor, and a small tokenizer with the processor's own tokens.
"""

import inspect
import json
import re
import string
from contextlib import suppress

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers.models.auto import (
    feature_extraction_auto,
    image_processing_auto,
    processing_auto,
    video_processing_auto,
)

from chiasm.models.checkpoint.files import INDEX, SINGLE_SHARD
from tests.support.architectures.recipes import RECIPES, Recipe
from tests.support.architectures.shrink import shrunk, with_sections
from tests.support.checkpoints import merged

MAX_PARAMETERS = 60_000_000
KINDS = ("image", "video", "audio")
PAD, BEGIN, END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
TEMPLATE = """\
{%- for turn in messages %}<|im_start|>{{ turn.role ~ '\\n' }}
{%- if turn.content is string %}{{ turn.content }}
{%- else %}{% for part in turn.content %}{% if part.type == 'text' %}{{ part.text }}
{#- Then media. #}CASES{% endif %}{% endfor %}
{%- endif %}{{ '<|im_end|>\\n' }}
{%- endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""
TOKEN = re.compile(r"(?<![\w\]])(<[^\s<>{}()\"'\\,=]{2,40}>|\[[A-Z_]{3,20}\])")
TOKEN_SETTING = re.compile(r"(\w+?)(_token)?_(id|index)")


class NoTinyModel(Exception):
    """transformers has no such architecture."""


def write_tiny(name, folder):
    """`name` is an architecture of vLLM's, or a recipe's. Returns the kinds of media it takes."""
    recipe = RECIPES.get(name, Recipe())
    architecture = recipe.architecture or name
    if not (kind := getattr(transformers, recipe.model_class or architecture, None)):
        raise NoTinyModel
    settings = merged(shrunk(kind.config_class(**recipe.before).to_dict()), recipe.config)
    text = settings.get("text_config") or settings
    text |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    source = inspect.getsource(inspect.getmodule(kind))
    if "mrope_section" in source and "mrope_section" not in str(recipe.config):
        with_sections(
            text, interleaved=re.search(r"slice\(\w+, \w+, 3\)|interleaved_mrope", source)
        )

    processor = _processor(architecture, settings, recipe)
    _set_token_ids(settings, processor, recipe)
    markers = _markers(architecture, processor, recipe)
    cases = "".join(
        f"{{% elif part.type == '{medium}' %}}{{{{ {marker!r} }}}}"
        for medium, marker in markers.items()
    )
    template = TEMPLATE.replace("CASES", cases)

    torch.manual_seed(1)
    config = kind.config_class.from_dict(settings)
    with torch.device("meta"):
        sizes = {name: weight.numel() for name, weight in kind(config).named_parameters()}
    if sum(sizes.values()) > MAX_PARAMETERS:
        raise ValueError(f"it is still large, above all in {max(sizes, key=sizes.get)}")
    model = kind(config)
    _stir(model, len(processor.tokenizer) - len(processor.tokenizer.get_added_vocab()) + 3)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(template)
    model.config.architectures = [architecture]
    model.config.save_pretrained(folder)
    _publish(folder, recipe)
    return list(markers)


def _publish(folder, recipe):
    """Gives files and tensors their published form, where that is not what was saved."""
    for name, changes in recipe.files.items():
        (folder / name).write_text(
            json.dumps(merged(json.loads((folder / name).read_text()), changes))
        )
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / SINGLE_SHARD).items()}
    for saved, published in recipe.prefixes.items():
        tensors = {re.sub(f"^{saved}", published, name): tensor for name, tensor in tensors.items()}
    (folder / SINGLE_SHARD).unlink()
    (folder / recipe.shard).parent.mkdir(exist_ok=True)
    save_file(tensors, folder / recipe.shard, {"format": "pt"})
    if recipe.shard != SINGLE_SHARD:
        index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, recipe.shard)}
        (folder / INDEX).write_text(json.dumps(index))


def _vllm_class(architecture):
    from vllm import ModelRegistry

    with suppress(Exception):  # some import only on a GPU
        return ModelRegistry.models[architecture].load_model_cls()


def byte_tokenizer(tokens, named):
    """Bytes, with merges across spaces and line breaks, so that a careless splice shows."""
    merges = [("Ġ", letter) for letter in string.ascii_lowercase] + [("Ċ", "Ċ")]
    pieces = [PAD, BEGIN, END, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    core = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens([PAD, BEGIN, END, *named.values(), *filter(str.strip, tokens)])
    core.add_tokens([AddedToken(token, normalized=False) for token in tokens if token.isspace()])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token=PAD,
        bos_token=BEGIN,
        eos_token=END,
        extra_special_tokens=named,
    )


def _processor(architecture, settings, recipe):
    name = recipe.processor_class or processing_auto.PROCESSOR_MAPPING_NAMES[settings["model_type"]]
    kind = getattr(transformers, name)
    sources = inspect.getsource(inspect.getmodule(kind))
    with suppress(Exception):
        sources += inspect.getsource(_vllm_class(architecture).get_placeholder_str)
    tokens, named = [*recipe.tokens, *TOKEN.findall(sources)], dict(recipe.named)

    vision = settings.get("vision_config") or {}
    arguments = {}
    for part in inspect.signature(kind.__init__).parameters:
        if part in recipe.processor and not isinstance(recipe.processor[part], dict):
            arguments[part] = recipe.processor[part]
        elif re.search("processor|extractor", part):
            arguments[part] = _part(part, settings, vision, recipe, kind.__module__.split(".")[2])
        elif (
            type(value := (vision | settings).get(part)) in (int, str, float)
            and "token" not in part
        ):
            arguments[part] = value
    tokenizers = [
        name for name in inspect.signature(kind.__init__).parameters if "tokenizer" in name
    ]
    while True:  # the processor asks its tokenizer for the tokens that it needs
        try:
            return kind(**arguments | {name: byte_tokenizer(tokens, named) for name in tokenizers})
        except (AttributeError, ValueError) as error:
            wanted = re.search(r"attribute '?(\w+_token)", str(error))
            if not wanted or wanted[1] in named:
                raise
            named[wanted[1]] = f"<|{wanted[1].removesuffix('_token')}|>"


def _part(part, settings, vision, recipe, module):
    """An image or video processor or a feature extractor, set to the tower's sizes."""
    tables = {
        "image": image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES,
        "video": video_processing_auto.VIDEO_PROCESSOR_MAPPING_NAMES,
    }
    table = tables.get(part[:5], feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES)
    changes = dict(recipe.processor.get(part, {}))
    name = (
        changes.pop("kind", None)
        or table.get(recipe.like or settings["model_type"])
        or table.get(module)
    )
    if isinstance(name, dict):
        name = name.get("torchvision") or next(iter(name.values()))
    kind = getattr(transformers, name or "WhisperFeatureExtractor")
    usual, fitted = kind(**changes), {}
    if type(getattr(usual, "patch_size", None)) is type(vision.get("patch_size")) is int:
        fitted["patch_size"] = vision["patch_size"]
    side = vision.get("image_size")
    side = side[0] if isinstance(side, list | tuple) else side
    for size in ("size", "crop_size"):
        sides = dict(getattr(usual, size, None) or {})
        if side and sides.keys() in ({"height", "width"}, {"shortest_edge"}):
            fitted[size] = dict.fromkeys(sides, side)
    if part[:5] == "video":  # vLLM normalises some models' videos as it does their images
        with suppress(Exception):
            images = _part("image_processor", settings, vision, recipe, module)
            fitted |= {"image_mean": images.image_mean, "image_std": images.image_std}
    if "Whisper" in kind.__name__ and (
        bins := (settings.get("audio_config") or {}).get("num_mel_bins")
    ):
        fitted["feature_size"] = bins
    return kind(**fitted | changes)


def _set_token_ids(settings, processor, recipe):
    tokenizer = processor.tokenizer
    for name, value in settings.items():
        found = TOKEN_SETTING.fullmatch(name)
        if isinstance(value, dict) and "model_type" in value:
            _set_token_ids(value, processor, recipe)
        elif (
            found
            and ("token" in name or found[1] in recipe.ids)
            and found[1] not in ("pad", "bos", "eos", "decoder_start")
        ):
            stem = found[1]
            own = recipe.ids.get(stem) or getattr(processor, f"{stem}_token", None)
            own = own or getattr(tokenizer, f"{stem}_token", None)
            own = own or next(
                (t for t in tokenizer.get_added_vocab() if stem in t.lower()), f"<|{stem}|>"
            )
            tokenizer.add_tokens([str(own)], special_tokens=True)
            settings[name] = tokenizer.convert_tokens_to_ids(str(own))


def _markers(architecture, processor, recipe):
    """What a published template would write for each kind of media."""
    if recipe.markers:
        return recipe.markers
    parts = {"image": "image_processor", "video": "video_processor", "audio": "(feature|audio)_"}
    markers = {}
    for kind in KINDS:
        if not any(re.match(parts[kind], part) for part in processor.get_attributes()):
            continue
        own = getattr(processor, f"{kind}_token", None)
        with suppress(Exception):
            stated = _vllm_class(architecture).get_placeholder_str(kind, 1)
            own = stated if stated and (own is None or str(own) in stated) else own
        if own is not None:
            markers[kind] = str(own)
    return markers


@torch.no_grad()
def _stir(model, num_plain_tokens):
    """Makes an answer depend on every tensor, and keeps special tokens out of it."""
    for name, weight in model.named_parameters():
        if not weight.is_floating_point():
            continue
        if weight.numel() == 1 or weight.std() < 1e-3:  # norms, biases and gates
            weight += 0.1 * torch.randn_like(weight)
        elif weight.ndim == 2 and "embed" not in name:
            weight.normal_(0, weight.shape[1] ** -0.5)
    if (head := model.get_output_embeddings()) is not None:
        head.weight[num_plain_tokens:] = 0
