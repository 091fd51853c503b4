"""What the rules in `shrink` and `tiny` cannot know: where transformers' defaults are not those of
any published checkpoint, or do not fit each other."""

from dataclasses import dataclass, field, replace

from chiasm.models.native.kimi.architecture import RESAVED_PREFIXES
from chiasm.tools.tiny.kimi import tiny_k25
from tests.support.checkpoints import merged


@dataclass(frozen=True)
class Recipe:
    architecture: str = ""  # vLLM's, if the recipe has another name
    model_class: str = ""  # transformers', if it has another name
    processor_class: str = ""
    like: str = ""  # the model_type whose image, video and audio processors it uses
    before: dict = field(default_factory=dict)  # arguments of the configuration that shrinks
    config: dict = field(default_factory=dict)  # changes to it afterwards
    processor: dict = field(default_factory=dict)  # its arguments, or those of one of its parts
    tokens: tuple = ()
    named: dict = field(default_factory=dict)  # the tokenizer's, such as image_token
    ids: dict = field(default_factory=dict)  # the token for a NAME_token_id in the configuration
    markers: dict = field(default_factory=dict)
    prefixes: dict = field(default_factory=dict)  # of tensors: as published, for each as saved
    files: dict = field(default_factory=dict)  # changes to the JSON files that were saved
    engine: dict = field(default_factory=dict)  # arguments that vLLM needs for it
    shard: str = "model.safetensors"


def named(**tokens):
    return {f"{name}_token": token for name, token in tokens.items()}


def text(**settings):
    return {"text_config": settings}


def vision(**settings):
    return {"vision_config": settings}


def rope(**settings):
    return text(rope_parameters=settings)


LLAVA = Recipe(processor={"num_additional_image_tokens": 1, "patch_size": 14})
ONEVISION = Recipe(
    config=vision(image_size=84) | {"image_grid_pinpoints": [[84, 168], [168, 84], [168, 168]]},
    processor={
        "num_image_tokens": 36,
        "image_processor": {"image_grid_pinpoints": [[84, 168], [168, 84], [168, 168]]},
    },
)
IDEFICS = Recipe(
    config=vision(image_size=128, patch_size=16),
    processor={
        "image_seq_len": 16,
        "image_processor": {"size": {"longest_edge": 256}, "max_image_size": {"longest_edge": 128}},
    },
    tokens=tuple(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
    markers={"image": "<image>"},
)
GLM_NAMES = {"image": "<|image|>", "video": "<|video|>"}
GLM_IDS = {
    f"{kind}_{edge}": f"<|{word}_of_{kind}|>"
    for kind in GLM_NAMES
    for edge, word in (("start", "begin"), ("end", "end"))
}
GLM = Recipe(
    processor_class="Glm4vProcessor",
    like="glm4v",
    ids=GLM_IDS,
    config=text(
        attention_bias=True,
        head_dim=64,
        rope_parameters={"partial_rotary_factor": 0.5, "mrope_section": [4, 6, 6]},
    ),
)
GEMMA_4_NAMES = named(
    boi="<|image>",
    eoi="<image|>",
    image="<|image|>",
    boa="<|audio>",
    eoa="<audio|>",
    audio="<|audio|>",
)
GEMMA_4 = Recipe(
    architecture="Gemma4ForConditionalGeneration",
    before=vision() | {"vision_soft_tokens_per_image": 70},
    config=text(global_head_dim=128, sliding_window=96, final_logit_softcapping=30.0)
    | vision(default_output_length=70, position_embedding_size=256),
    processor={"image_seq_length": 70, "image_processor": {"max_soft_tokens": 70}},
    named=GEMMA_4_NAMES,
    markers={"image": "<|image|>", "video": "<|video|>"},
)
HEARING = {"markers": GEMMA_4.markers | {"audio": "<|audio|>"}}
GRANITE_SPEECH = Recipe(config={"has_lora_adapter": False})
INTERNVL = Recipe(
    model_class="InternVLForConditionalGeneration",
    config=vision(image_size=[112, 112], attention_bias=True)
    | text(architectures=["Qwen2ForCausalLM"])
    | {"image_seq_length": 16, "tie_word_embeddings": False},
    processor={"image_processor": {"crop_to_patches": True}},
    named=named(
        start_image="<img>", end_image="</img>", context_image="<IMG_CONTEXT>", video="<video>"
    ),
    markers={"image": "<IMG_CONTEXT>\n", "video": "<video>\n"},
)
OMNI_NAMES = named(
    image="<|IMAGE|>",
    video="<|VIDEO|>",
    audio="<|AUDIO|>",
    vision_bos="<|vision_bos|>",
    vision_eos="<|vision_eos|>",
    audio_bos="<|audio_bos|>",
    audio_eos="<|audio_eos|>",
)
OMNI = Recipe(
    processor_class="Qwen2_5OmniProcessor",
    like="qwen2_5_vl",
    named=OMNI_NAMES,
    prefixes={"": "thinker."},
    config={"vision_start_token_id": 0, "vision_end_token_id": 0},
    ids={
        f"{kind}_{edge}": f"<|{kind}_{word}|>"
        for kind in ("vision", "audio")
        for edge, word in (("start", "bos"), ("end", "eos"))
    },
    markers={
        "image": "<|vision_bos|><|IMAGE|><|vision_eos|>",
        "video": "<|vision_bos|><|VIDEO|><|vision_eos|>",
        "audio": "<|audio_bos|><|AUDIO|><|audio_eos|>",
    },
)
LIGHT_ON_NAMES = named(
    image="<|image_pad|>", image_break="<|vision_pad|>", image_end="<|vision_end|>"
)
QWEN_ASR = Recipe(
    config={"audio_config": {"conv_chunksize": 500}}, named=named(audio="<|audio_pad|>")
)
CONVOLVING = text(layer_types=["conv", "full_attention"] * 2, block_dim=128, conv_dim=128)
MINICPM = Recipe(
    config=vision(insert_layer_id=0) | {"insert_layer_id": 0},
    named=named(
        image="<|image_pad|>",
        video="<|video_pad|>",
        image_start="<image>",
        image_end="</image>",
        slice_start="<slice>",
        slice_end="</slice>",
        image_id_start="<image_id>",
        image_id_end="</image_id>",
    ),
    markers={"image": "<|image_pad|>", "video": "<|video_pad|>"},
)
KIMI_PROCESSING = tiny_k25().files["preprocessor_config.json"]["media_proc_cfg"] | {
    "in_patch_limit_video": None,
    "fixed_output_tokens": None,
}


def extended(recipe, **changes):
    """Dictionaries are merged."""
    return replace(recipe, **{k: merged(getattr(recipe, k), v) for k, v in changes.items()})


def for_generation(**recipes):
    return {f"{name}ForConditionalGeneration": recipe for name, recipe in recipes.items()}


RECIPES = for_generation(
    Aria=Recipe(
        config=vision(image_size=980, patch_size=14),
        processor={"image_processor": {"max_image_size": 490}},
        named=named(image="<|img|>"),
    ),
    Blip2=Recipe(
        processor={"num_query_tokens": 32},
        config=text(architectures=["OPTForCausalLM"]),
        markers={"image": ""},
    ),
    CohereCompass=Recipe(
        config=rope(
            full_attention={
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [12, 10, 10],
                "mrope_interleaved": True,
            }
        )
        | {"tie_word_embeddings": True}
    ),
    Cosmos3=Recipe(
        model_class="Cosmos3OmniForConditionalGeneration",
        processor_class="Qwen3VLProcessor",
        config=rope(mrope_section=[12, 10, 10], mrope_interleaved=True),
        shard="transformer/model.safetensors",
    ),
    Cosmos3Edge=Recipe(
        prefixes={r"(.*visual.*)down_proj": r"\1fc2", r"(.*visual.*)up_proj": r"\1fc1"},
        shard="transformer/model.safetensors",
    ),
    Ernie4_5_VLMoe=Recipe(processor={"video_processor": {"draw_on_frames": False}}),
    Gemma3=Recipe(
        config=vision(image_size=224, patch_size=14, vision_use_head=False)
        | text(sliding_window=96)
        | {"mm_tokens_per_image": 64},
        processor={"image_seq_length": 64},
        tokens=tuple("\n" * count for count in range(1, 5)),
        named=named(boi="<start_of_image>", eoi="<end_of_image>", image="<image_soft_token>"),
        ids={"image": "<image_soft_token>"},
        markers={"image": "<start_of_image>"},
    ),
    # As the large ones: with experts, and with images that attend both ways.
    Gemma4=extended(
        GEMMA_4,
        config=text(
            use_bidirectional_attention="vision",
            hidden_size_per_layer_input=0,
            attention_k_eq_v=True,
            num_global_key_value_heads=1,
            enable_moe_block=True,
            num_experts=4,
            top_k_experts=2,
            moe_intermediate_size=64,
        ),
    ),
    Gemma4Unified=extended(
        GEMMA_4,
        architecture="",
        before={"audio_config": {}},
        config=vision(num_soft_tokens=70) | {"audio_config": {"audio_embed_dim": 640}},
        **HEARING,
    ),
    GlmAsr=Recipe(config={"audio_config": {"intermediate_size": 512}}),
    Glm4v=GLM,
    Glm4vMoe=extended(GLM, config=text(use_qk_norm=False)),
    GlmOcr=replace(
        GLM,
        config=text(
            intermediate_size=384,
            head_dim=64,
            rope_parameters={"partial_rotary_factor": 1.0, "mrope_section": [8, 12, 12]},
        ),
    ),
    Granite4Vision=Recipe(
        before=vision(model_type="siglip_vision_model"),
        config=vision(image_size=336, patch_size=14, vision_use_head=False)
        | {"vision_feature_select_strategy": "full"}
        | {"deepstack_layer_map": [[-1, 0], [-2, 1]], "downsample_rate": "4/8"}
        | {"spatial_target_layers": [], "qformer_config": {"intermediate_size": 3072}},
        like="llava_next",
    ),
    GraniteDocling=Recipe(tokens=IDEFICS.tokens),
    GraniteSpeech=GRANITE_SPEECH,
    GraniteSpeechPlus=GRANITE_SPEECH,
    HunYuanVL=Recipe(
        config=text(head_dim=64),
        ids={"im_start": "<|image_start|>", "im_end": "<|image_end|>"},
        markers={"image": "<|image_start|><|image|><|image_end|>"},
    ),
    Idefics3=IDEFICS,
    InternS1=INTERNVL,
    InternVL=INTERNVL,
    Lfm2Vl=Recipe(config=CONVOLVING | vision(vision_use_head=False)),
    Lfm3Vl=Recipe(
        config=CONVOLVING,
        named=named(image="<|image|>"),
        tokens=("<|vision_start|>", "<|vision_end|>"),
    ),
    LightOnOCR=Recipe(
        model_class="Mistral3ForConditionalGeneration",
        processor_class="LightOnOcrProcessor",
        ids={"image": "<|image_pad|>"},
        markers={"image": "<|image_pad|>"},
        before=text(model_type="qwen3"),
        config=text(architectures=["Qwen3ForCausalLM"]),
        named=LIGHT_ON_NAMES,
        processor={"image_processor": {"kind": "PixtralImageProcessor", "patch_size": 28}},
        files={"processor_config.json": LIGHT_ON_NAMES},
    ),
    InternS2Preview=Recipe(model_class="Qwen3_5MoeForConditionalGeneration"),
    KimiK25=Recipe(
        model_class="Kimi_K25ForConditionalGeneration",
        config=text(scoring_func="sigmoid", topk_method="noaux_tc")
        | {"use_unified_vision_chunk": True, "tie_word_embeddings": False},
        processor={"image_processor": {"media_proc_cfg": KIMI_PROCESSING}},
        named=named(image="<|media_pad|>"),
        markers={"image": "<|media_begin|>image<|media_content|><|media_pad|><|media_end|>\n"},
        prefixes=RESAVED_PREFIXES,
    ),
    MiniCPMOcr=extended(MINICPM, config=text(tie_word_embeddings=True)),
    MiniCPMV4_6=MINICPM,
    MiniCPMV4_7=MINICPM,
    Qwen3ASR=QWEN_ASR,
    Llama4=Recipe(
        config=vision(image_size=112, intermediate_size=512, projector_input_dim=128),
        ids={"image": "<|patch|>"},
    ),
    Llava=LLAVA,
    LlavaNext=LLAVA,
    LlavaNextVideo=LLAVA,
    LlavaOnevision=ONEVISION,
    Mistral3=Recipe(processor={"spatial_merge_size": 2}),
    Molmo2=Recipe(ids={"image_patch": "<im_patch>"}, tokens=("<im_patch>",)),
    Molmo3=Recipe(
        engine={"max_num_batched_tokens": 12288},
        config={"image_col_id": 0, "corresponding_patch_id": 0}
        | {"adapter_config": {"vision_feature_layer": [1]}},
        named=named(
            image="<|image|>",
            video="<|video|>",
            image_patch="<im_patch>",
            image_col="<im_col>",
            image_low_res="<im_low>",
            point_patch="<|point_patch|>",
            point_subpatch="<|point_subpatch|>",
            point_location="<|point_loc|>",
            segmentation_mask="<|seg_mask|>",
            center_patch="<|center_patch|>",
        ),
        ids={
            "image_patch": "<im_patch>",
            "image_low_res": "<im_low>",
            "image_col": "<im_col>",
            **{
                n: f"<|{n}|>"
                for n in ("point_patch", "point_subpatch", "point_loc", "seg_mask", "center_patch")
            },
        },
    ),
    MuseGlimmer=Recipe(config={"out_hidden_size": 512}),
    PaliGemma=Recipe(
        config=vision(image_size=224, patch_size=14),
        processor={"image_processor": {"image_seq_length": 256}},
        tokens=("\n",),
        markers={"image": ""},
    ),
    QianfanOCR=extended(
        replace(INTERNVL, model_class="", markers={"image": "<image>"}),
        processor={
            "image_processor": {
                "image_mean": [0.485, 0.456, 0.406],
                "image_std": [0.229, 0.224, 0.225],
            }
        },
        prefixes={"language_model.model.encoder.": "language_model.model."},
        config={"min_dynamic_patch": 1, "max_dynamic_patch": 12, "dynamic_image_size": True}
        | {"use_thumbnail": True, "force_image_size": 112, "ps_version": "v2", "select_layer": -1}
        | text(architectures=["Qwen3ForCausalLM"]),
    ),
    Qwen4Moe=Recipe(config=vision(deepstack_visual_indexes=[]) | text(output_gate_type="silu")),
    Qwen2_5OmniThinker=OMNI,
    Qwen3OmniMoeThinker=extended(
        OMNI,
        processor_class="Qwen3OmniMoeProcessor",
        config=vision(image_size=768, apply_vit_abs_pos_embed=True) | {"audio_end_token_id": 0},
    ),
    Qwen3VLMoe=Recipe(config=text(norm_topk_prob=True, moe_intermediate_size=96)),
    SmolVLM=IDEFICS,
    Step3p7=Recipe(config=text(sliding_window=96)),
    VibeVoiceAsr=Recipe(
        config={
            f"{part}_tokenizer_encoder_config": {"num_filters": 2, "depths": [1] * 7}
            for part in ("acoustic", "semantic")
        }
    ),
) | {
    "Qwen3ASRRealtimeGeneration": replace(QWEN_ASR, model_class="Qwen3ASRForConditionalGeneration"),
    # As E2B and E4B: with audio, embeddings for each layer, and layers that share keys and values.
    "Gemma4ForConditionalGeneration, as E2B": extended(
        GEMMA_4, before={"audio_config": {}}, config=text(num_kv_shared_layers=2), **HEARING
    ),
}
