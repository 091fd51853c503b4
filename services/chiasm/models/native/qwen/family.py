from functools import partial
from typing import Any

from chiasm.models.checkpoint.files import Checkpoint
from chiasm.models.family import ChatFormat, Language, NativeFamily
from chiasm.models.markup import ToolFormat
from chiasm.models.native.qwen.architecture import (
    LANGUAGE,
    ExpertLayout,
    TowerConfig,
    language_shapes,
)
from chiasm.models.native.qwen.markup import EFFORTS, JSON_TOOLS, QWEN_REASONING, XML_TOOLS
from chiasm.models.native.qwen.media import QwenRules
from chiasm.runtime.errors import StartupError

# By model_type: the family's name, and its class in vLLM.
KINDS = {
    "qwen3_vl": ("qwen3-vl", "Qwen3VLForConditionalGeneration"),
    "qwen3_vl_moe": ("qwen3-vl-moe", "Qwen3VLMoeForConditionalGeneration"),
    "qwen3_5": ("qwen3.5", "Qwen3_5ForConditionalGeneration"),
    "qwen3_5_moe": ("qwen3.5-moe", "Qwen3_5MoeForConditionalGeneration"),
}
# The tokenizer does not mark these as special.
MARKERS = ("think", "tool_call", "tool_response")
# Values in an image's embedding, unless its request asks for more: in float32 they fill one cache
# entry of the default size. The published limit would make one image up to 1.3 GB.
USUAL_EMBEDDING_VALUES = 64 * 2**20


def load_qwen(checkpoint: Checkpoint) -> NativeFamily:
    config, model_type = checkpoint.config, checkpoint.config["model_type"]
    name, architecture = KINDS[model_type]
    hybrid = model_type.startswith("qwen3_5")
    # transformers leaves Qwen3.5's deepstack out, whatever the configuration says.
    no_deepstack: dict[str, Any] = {"deepstack_visual_indexes": []} if hybrid else {}
    tower = TowerConfig.parse(config["vision_config"] | no_deepstack)
    image, video = checkpoint.image_settings(), checkpoint.video_settings()
    mean, std = image["image_mean"], image["image_std"]
    if (video.get("image_mean", mean), video.get("image_std", std)) != (mean, std):
        raise StartupError(f"{checkpoint.name} normalises video unlike images; that is unsupported")
    step = tower.patch_size * tower.merge_side
    text = _text_config(checkpoint)
    layouts: list[ExpertLayout] = (
        ["fused", "separate"] if hybrid else ["transposed", "fused", "separate"]
    )
    return NativeFamily(
        name=name,
        media=QwenRules.parse(image, video, step, USUAL_EMBEDDING_VALUES // tower.embedding_width),
        chat=_chat_format(checkpoint, XML_TOOLS if hybrid else JSON_TOOLS),
        vision=tower.vision(mean, std),
        language=Language(
            architecture,
            text,
            partial(language_shapes, text, layouts[0]),
            other_layouts=[partial(language_shapes, text, layout) for layout in layouts[1:]],
            prefixes={f"{LANGUAGE}.": "model.", "lm_head.": "lm_head."},
            converter=f"{__package__}.language" if model_type == "qwen3_vl_moe" else "",
            engine_config=config | {"text_config": text},
            grid_scale=tower.merge_side,
        ),
        unused_prefixes=("mtp.",),
    )


def _chat_format(checkpoint: Checkpoint, tools: ToolFormat) -> ChatFormat:
    template = checkpoint.chat_template() or ""
    return ChatFormat(
        placeholder="<|image_pad|>",
        placeholder_id=checkpoint.config["image_token_id"],
        end_tokens=("<|im_end|>", "<|endoftext|>"),
        control_tokens=tuple(f"<{slash}{name}>" for name in MARKERS for slash in ("", "/")),
        # Each pair of frames has a start and an end of its own, in place of the clip's.
        video_markers=("<|vision_start|><|video_pad|><|vision_end|>", "<|video_pad|>"),
        video_placeholder_id=checkpoint.config["video_token_id"],
        # Only its template tells a Thinking checkpoint from an Instruct one.
        reasoning=QWEN_REASONING if QWEN_REASONING.begin in template else None,
        efforts=EFFORTS if "reasoning_effort" in template else {},
        tools=tools,
        one_system_turn=True,
    )


def _text_config(checkpoint: Checkpoint) -> dict[str, Any]:
    config = checkpoint.config
    text: dict[str, Any] = {"model_type": f"{config['model_type']}_text"} | config["text_config"]
    text["tie_word_embeddings"] = config.get("tie_word_embeddings", False)
    if num_experts := text.get("num_experts") or text.pop("num_local_experts", None):
        # transformers saves the count under another name, and leaves out the normalisation.
        text = {"norm_topk_prob": True} | text | {"num_experts": num_experts}
    return text
