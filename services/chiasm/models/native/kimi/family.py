from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from chiasm.models.checkpoint.files import Checkpoint
from chiasm.models.family import LLAVA_PREFIXES, ChatFormat, Language, NativeFamily
from chiasm.models.native.kimi.architecture import MoonVitConfig, language_shapes
from chiasm.models.native.kimi.markup import K25_REASONING, K25_TOOLS, VL_REASONING
from chiasm.models.native.kimi.media import KimiK25Rules, KimiRules, KimiVlRules
from chiasm.models.native.kimi.tokenizer import VOCABULARY_FILE, build_tokenizer
from chiasm.runtime.errors import StartupError

ARCHITECTURES = {
    "kimi_vl": "KimiVLForConditionalGeneration",
    "kimi_k25": "KimiK25ForConditionalGeneration",
}
VIDEO_MARKER = "<|kimi_k25_video_placeholder|>"
# Where a checkpoint sets these, its processor does something that ours does not.
UNSUPPORTED_SETTINGS = ("fixed_output_tokens", "in_patch_limit_video", "max_num_frames_each_video")


def load_vl(checkpoint: Checkpoint) -> NativeFamily:
    preprocessing = checkpoint.image_settings()
    if not preprocessing.get("pad_input"):
        raise StartupError(f"{checkpoint.name} does not set pad_input, which is not supported")
    tower = MoonVitConfig.parse(
        checkpoint.config["vision_config"],
        prefix="",
        projector=tuple(f"multi_modal_projector.{x}" for x in ("pre_norm", "linear_1", "linear_2")),
    )
    rules = KimiVlRules(tower.patch_size, tower.merge_side, preprocessing["in_token_limit"])
    family = _family("kimi-vl", checkpoint, tower, rules, preprocessing)
    return replace(family, chat=replace(family.chat, reasoning=VL_REASONING))


def load_k25(checkpoint: Checkpoint) -> NativeFamily:
    preprocessing = checkpoint.image_settings()["media_proc_cfg"]
    for name in UNSUPPORTED_SETTINGS:
        if preprocessing.get(name) is not None:
            raise StartupError(f"{checkpoint.name} sets {name}, which is not supported")
    tower = MoonVitConfig.parse(
        checkpoint.config["vision_config"],
        prefix="vt_",
        projector=tuple(f"mm_projector.{x}" for x in ("pre_norm", "proj.0", "proj.2")),
    )
    rules = KimiK25Rules(
        patch_size=tower.patch_size,
        merge_side=tower.merge_side,
        max_patches=preprocessing["in_patch_limit"],
        max_side_patches=preprocessing["patch_limit_on_one_side"],
        max_frame_patches=preprocessing["in_patch_limit_each_frame"],
        chunk_frames=preprocessing["temporal_merge_kernel_size"],
        fps=float(preprocessing["sample_fps"]),
    )
    family = _family("kimi-k2.5", checkpoint, tower, rules, preprocessing)
    marker = checkpoint.config.get("video_placeholder", VIDEO_MARKER)
    chat = replace(family.chat, video_markers=(marker,), reasoning=K25_REASONING, tools=K25_TOOLS)
    return replace(family, chat=chat)


def _family(
    name: str,
    checkpoint: Checkpoint,
    tower: MoonVitConfig,
    rules: KimiRules,
    preprocessing: Mapping[str, Any],
) -> NativeFamily:
    text = _text_config(checkpoint.config)
    chat = ChatFormat(
        placeholder="<|media_pad|>",
        placeholder_id=checkpoint.config["media_placeholder_token_id"],
        end_tokens=("<|im_end|>", "[EOS]"),
    )
    if checkpoint.has(VOCABULARY_FILE) or not checkpoint.has(chat.tokenizer_file):
        named = checkpoint.json("tokenizer_config.json")["added_tokens_decoder"].values()
        chat = replace(chat, tokenizer_file=VOCABULARY_FILE, tokenizer_json=build_tokenizer)
    else:  # as transformers saved it, and so as a fine-tune was trained with it
        named = checkpoint.json(chat.tokenizer_file)["added_tokens"]
    return NativeFamily(
        name=name,
        media=rules,
        chat=replace(chat, control_tokens=tuple(token["content"] for token in named)),
        vision=tower.vision(
            text["hidden_size"], preprocessing["image_mean"], preprocessing["image_std"]
        ),
        language=Language(
            ARCHITECTURES[checkpoint.config["model_type"]],
            text,
            partial(language_shapes, text),
            prefixes=LLAVA_PREFIXES,
            converter=f"{__package__}.language",
        ),
    )


def _text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    text: dict[str, Any] = {**config["text_config"], "model_type": "deepseek_v3"}
    if quantization := text.get("quantization_config") or config.get("quantization_config"):
        text["quantization_config"] = dict(quantization)
    return text
