"""Each family's independent reference, behind one interface.

`parts` are one user turn's texts, images and Videos. `patches` gives the normalised real patches
of each unit, `embed` the embedding rows, and `score` the prompt's ids and the log-probabilities at
each step of a continuation.
"""

import base64
import json
import tempfile
from pathlib import Path

import numpy as np
import tiktoken
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.video_utils import VideoMetadata

from tests.support.checkpoints import QWEN_NAMES
from tests.support.clips import Video

KIMI_PATTERN = (
    r"[\p{Han}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def read_json(path):
    return json.loads(Path(path).read_text())


def kimi_tiktoken(folder):
    lines = (folder / "tiktoken.model").read_text().splitlines()
    ranks = {base64.b64decode(line.split()[0]): int(line.split()[1]) for line in lines}
    named = read_json(folder / "tokenizer_config.json")["added_tokens_decoder"]
    special = {token["content"]: int(token_id) for token_id, token in named.items()}
    return tiktoken.Encoding(
        "kimi", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens=special
    )


def load_whole(kind, folder):
    """Loading proves the checkpoint's tensor names: transformers must know each, and lack none."""
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    return model.requires_grad_(False)


def continued(logits, continuation):
    return logits[0, -len(continuation) - 1 : -1].log_softmax(-1)


class ProcessorReference:
    """A family that transformers knows whole."""

    def __init__(self, folder):
        self.processor = transformers.AutoProcessor.from_pretrained(folder)
        self.processor.image_processor = self.pillow_processor.from_pretrained(folder)
        self.model = load_whole(transformers.AutoModelForImageTextToText, folder)

    def inputs(self, *turns, **options):
        """Each turn is a role, then its parts."""

        def kind(part):
            return (
                "text" if isinstance(part, str) else "video" if isinstance(part, Video) else "image"
            )

        messages = [
            {"role": role, "content": [{"type": kind(part), "text": part} for part in parts]}
            for role, *parts in turns
        ]
        parts = [part for _, *parts in turns for part in parts]
        if images := [part for part in parts if kind(part) == "image"]:
            options["images"] = images
        for video in (part for part in parts if kind(part) == "video"):
            frames = np.stack(video.frames())
            fps = float(video.fps)
            metadata = VideoMetadata(len(frames), fps=fps, duration=len(frames) / fps)
            options |= {
                "videos": [[frames]],
                "video_metadata": [[metadata]],
                "do_sample_frames": True,
            }
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = self.processor(text=text, return_tensors="pt", **options)
        inputs.pop("num_crops", None)
        return inputs

    def score(self, parts, continuation, **options):
        inputs = self.inputs(("user", *parts), **options)
        del inputs["attention_mask"]
        # In two passes, or a placeholder that random weights have written would ask for an image.
        first = self.model(**inputs, use_cache=True)
        rest = self.model(torch.tensor([continuation]), past_key_values=first.past_key_values)
        logits = torch.cat([first.logits, rest.logits], 1)
        return inputs["input_ids"][0].tolist(), continued(logits, continuation)


class SmolVlmReference(ProcessorReference):
    pillow_processor = transformers.SmolVLMImageProcessorPil

    def answer(self, *turns, split=True, max_tokens=16):
        """The prompt's ids and the greedy answer's."""
        inputs = self.inputs(*turns, do_image_splitting=split)
        output = self.model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)
        length = inputs["input_ids"].shape[1]
        return output[0, :length].tolist(), output[0, length:].tolist()

    def patches(self, image, **options):
        size = self.model.config.vision_config.patch_size
        tiles = self.inputs(("user", image), **options)["pixel_values"][0]
        return torch.nn.functional.unfold(tiles, size, stride=size).transpose(1, 2).flatten(0, 1)

    def embed(self, image, **options):
        pixels = self.inputs(("user", image), **options)["pixel_values"]
        return torch.cat(self.model.get_image_features(pixels).pooler_output)


class Idefics3Reference(ProcessorReference):
    pillow_processor = transformers.Idefics3ImageProcessorPil


class AriaReference(ProcessorReference):
    pillow_processor = transformers.AriaImageProcessorPil

    def patches(self, image, **options):
        inputs = self.inputs(("user", image), **options)
        real = torch.nn.functional.max_pool2d(inputs["pixel_mask"].float(), 14).flatten() > 0
        return torch.nn.functional.unfold(inputs["pixel_values"], 14, stride=14)[0].T[real]

    def embed(self, image, **options):
        inputs = self.inputs(("user", image), **options)
        features = self.model.get_image_features(inputs["pixel_values"], inputs["pixel_mask"])
        return features.pooler_output[0]


class QwenReference(ProcessorReference):
    pillow_processor = transformers.Qwen2VLImageProcessorPil

    def patches(self, image, **options):
        """transformers has them square by square, and each twice, as the frames of a pair."""
        inputs = self.inputs(("user", image), **options)
        _, rows, columns = inputs["image_grid_thw"][0].tolist()
        squares = inputs["pixel_values"].view(rows // 2, columns // 2, 2, 2, 3, 2, -1)
        return squares[..., 0, :].transpose(1, 2).reshape(rows * columns, -1)

    def embed(self, image, **options):
        inputs = self.inputs(("user", image), **options)
        return self.rows(inputs["pixel_values"], inputs["image_grid_thw"])

    def rows(self, pixels, grids):
        """The tower's output, with each deepstack level beside it."""
        output = self.model.model.visual(pixels, grids)
        return torch.cat([output.pooler_output, *getattr(output, "deepstack_features", [])], 1)

    def score(self, parts, continuation, history=(), **options):
        inputs = self.inputs(*history, ("user", *parts), **options)
        prompt = inputs["input_ids"][0].tolist()
        steps = iter(continuation)
        # generate() knows how positions go on after a picture. It is made to follow our tokens.
        output = self.model.generate(
            **inputs,
            max_new_tokens=len(continuation),
            do_sample=False,
            eos_token_id=None,
            prefix_allowed_tokens_fn=lambda *_: [next(steps)],
            output_logits=True,
            return_dict_in_generate=True,
        )
        return prompt, torch.cat(output.logits).log_softmax(-1)


class KimiK25Reference:
    """transformers' model, vLLM's Pillow-based processor, tiktoken, and the prompt written out."""

    before = "<|im_user|>user<|im_middle|>"
    image = "<|media_begin|>image<|media_content|>{}<|media_end|>\n"
    after = "<|im_end|><|im_assistant|>assistant<|im_middle|><think>"
    patch_limit = 16384

    def __init__(self, folder):
        self.tokenizer = kimi_tiktoken(folder)
        self.model = self.load(folder)

    def load(self, folder):
        return load_whole(transformers.Kimi_K25ForConditionalGeneration, folder)

    def preprocess(self, media):
        from vllm.transformers_utils.processors.kimi_k25_vision_fused import (
            KimiK25FusedVisionProcessor,
        )

        settings = {
            "in_patch_limit": self.patch_limit,
            "in_patch_limit_each_frame": 4096,
            "patch_limit_on_one_side": 512,
            "patch_size": 14,
            "merge_kernel_size": 2,
            "temporal_merge_kernel_size": 4,
            "in_patch_limit_video": None,
            "fixed_output_tokens": None,
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
        }
        kind = "video_chunk" if isinstance(media, list) else "image"
        inputs = KimiK25FusedVisionProcessor(settings).preprocess(
            [{"type": kind, kind: media}], "pt"
        )
        return inputs["pixel_values"], inputs["grid_thws"]

    def patches(self, media):
        return self.preprocess(media)[0].flatten(1)

    def embed(self, media):
        """An image, or a list of up to four frames."""
        body = self.model.model
        return body.mm_projector(body.vision_tower(*self.preprocess(media)).pooler_output)[:, 0]

    def score(self, parts, continuation):
        text, rows = self.before, []

        def pads(media):
            rows.append(self.embed(media))
            return "<|media_pad|>" * len(rows[-1])

        for part in parts:
            if isinstance(part, Video):
                # The tests' clip has 25 frames at 5 a second, so ten of them are taken.
                frames = part.frames()
                assert (len(frames), part.fps) == (25, 5)
                chunks = {"00.000": [0, 3, 5, 8], "02.200": [11, 13, 16, 19], "04.200": [21, 24]}
                for time, indices in chunks.items():
                    text += f"00:00:{time}<|media_begin|>video<|media_content|>"
                    text += pads([frames[index] for index in indices]) + "<|media_end|>"
                text += "\n"
            else:
                text += part if isinstance(part, str) else self.image.format(pads(part))
        prompt = self.tokenizer.encode(text + self.after, allowed_special="all")
        embeddings = self.model.get_input_embeddings()(torch.tensor(prompt + continuation))
        if rows:
            pad = self.tokenizer.encode_single_token("<|media_pad|>")
            embeddings[: len(prompt)][torch.tensor(prompt) == pad] = torch.cat(rows)
        return prompt, continued(self.model(inputs_embeds=embeddings[None]).logits, continuation)


class KimiVlReference(KimiK25Reference):
    """For still images Kimi-VL is Kimi-K2.5 under other names, which transformers does know."""

    before = "<|im_system|>system<|im_middle|>You are a helpful assistant<|im_end|>"
    before += KimiK25Reference.before
    image = "<|media_start|>image<|media_content|>{}<|media_end|>"
    after = "<|im_end|><|im_assistant|>assistant<|im_middle|>"
    patch_limit = 4096

    def load(self, folder):
        config = read_json(folder / "config.json")
        del config["vision_config"]["model_type"]
        config["model_type"] = "kimi_k25"
        config["projection_hidden_size"] = config["vision_config"]["hidden_size"]
        tensors = {
            name.replace("multi_modal_projector", "mm_projector")
            .replace("linear_1", "proj.0")
            .replace("linear_2", "proj.2"): tensor
            for shard in folder.glob("*.safetensors")
            for name, tensor in load_file(shard).items()
        }
        with tempfile.TemporaryDirectory() as renamed:
            Path(renamed, "config.json").write_text(json.dumps(config))
            save_file(tensors, Path(renamed, "model.safetensors"))
            return super().load(renamed)

    def expert_margins(self, parts, continuation):
        """At each step, how far the last layer's chosen experts score above the next one."""
        router, inputs = self.model.model.language_model.layers[-1].mlp.gate, []
        with router.register_forward_pre_hook(lambda _, given: inputs.append(given[0])):
            self.score(parts, continuation)
        states = inputs[0].flatten(0, -2)[-len(continuation) - 1 : -1]
        scores = (states @ router.weight.T).sigmoid() + router.e_score_correction_bias
        *_, last_chosen, first_left = scores.topk(router.top_k + 1).values.T
        return last_chosen - first_left


REFERENCES = {
    "kimi-vl": KimiVlReference,
    "kimi-k2.5": KimiK25Reference,
    "aria": AriaReference,
    "smolvlm": SmolVlmReference,
} | dict.fromkeys(QWEN_NAMES, QwenReference)
