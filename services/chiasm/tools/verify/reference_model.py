"""Any model as transformers runs it: its processor, its tower and its answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from PIL.Image import Image
from torch import Tensor


@dataclass(frozen=True)
class Frames:
    """A clip, of which the model is to see every frame."""

    images: Sequence[Image]
    fps: float = 1


@dataclass(frozen=True)
class Sound:
    samples: NDArray[np.float32]
    rate: int


Part: TypeAlias = str | Image | Frames | Sound  # of a user's message


class ReferenceModel:
    def __init__(self, folder: Path, *, takes_media: bool, trusted: bool = False) -> None:
        self._folder, self._trusted, self._takes_media = folder, trusted, takes_media
        kind = transformers.AutoProcessor if takes_media else transformers.AutoTokenizer
        self.processor = kind.from_pretrained(folder, trust_remote_code=trusted)
        self._tokenizer = getattr(self.processor, "tokenizer", self.processor)
        self.model: Any = None

    def load(self, dtype: torch.dtype, tensors: Mapping[str, Tensor] | None = None) -> None:
        """Loads the whole model, or else these tensors of its tower and no language model."""
        config = transformers.AutoConfig.from_pretrained(
            self._folder, trust_remote_code=self._trusted
        )
        options: dict[str, Any] = {"config": config, "dtype": dtype}
        if tensors is not None:
            text = config.get_text_config()
            text.num_hidden_layers, options["state_dict"] = 0, dict(tensors)
            vars(config).pop("quantization_config", None)
        if not (kind := getattr(transformers, config.architectures[0], None)):
            auto = "AutoModelForMultimodalLM" if self._takes_media else "AutoModelForCausalLM"
            kind, options["trust_remote_code"] = getattr(transformers, auto), self._trusted
        source = self._folder if tensors is None else None
        self.model = kind.from_pretrained(source, **options).requires_grad_(False)

    def text(self, parts: Sequence[Part]) -> str:
        content: Any = [{"type": kind_of(part), "text": part} for part in parts]
        if not self._takes_media:
            content = "\n".join(map(str, parts))
        writer = self.processor if self.processor.chat_template else self._tokenizer
        turn = {"role": "user", "content": content}
        return str(writer.apply_chat_template([turn], add_generation_prompt=True, tokenize=False))

    def inputs(self, parts: Sequence[Part], **options: Any) -> Any:
        if images := [part for part in parts if isinstance(part, Image)]:
            options["images"] = [images]
        if clips := [part for part in parts if isinstance(part, Frames)]:
            options["videos"] = [np.stack(list(map(np.asarray, clip.images))) for clip in clips]
            options |= {"video_metadata": list(map(metadata_of, clips)), "do_sample_frames": False}
            options["return_metadata"] = True
        if sounds := [part for part in parts if isinstance(part, Sound)]:
            options |= {"audio": [s.samples for s in sounds], "sampling_rate": sounds[0].rate}
        usual = {"text": [self.text(parts)], "add_special_tokens": False, "return_tensors": "pt"}
        if not (images or clips or sounds):
            return self._tokenizer(**usual)
        if "mm_token_type_ids" in self.processor.model_input_names:
            options["return_mm_token_type_ids"] = True
        inputs = self.processor(**usual, **options)
        inputs.pop("video_metadata", None)
        return inputs.to(self.model.dtype) if self.model else inputs

    @torch.inference_mode()
    def score(
        self, parts: Sequence[Part], answer: Sequence[int], **options: Any
    ) -> tuple[list[int], Tensor]:
        """The prompt's ids, and all log-probabilities at each step of the answer."""
        inputs, steps = self.inputs(parts, **options), iter(answer)
        output = self.model.generate(
            **inputs,
            max_new_tokens=len(answer),
            do_sample=False,
            eos_token_id=None,
            prefix_allowed_tokens_fn=lambda *_: [next(steps)],
            output_logits=True,
            return_dict_in_generate=True,
        )
        return inputs["input_ids"][0].tolist(), torch.cat(output.logits).float().log_softmax(-1)

    @torch.inference_mode()
    def input_rows(self, parts: Sequence[Part], **options: Any) -> Tensor:
        """What the language model would be given for each of the prompt's tokens."""

        def stop(module: object, args: object, kwargs: dict[str, Any]) -> None:
            raise _Reached(kwargs["inputs_embeds"][0])

        with self.model.get_decoder().register_forward_pre_hook(stop, with_kwargs=True):
            try:
                self.model(**self.inputs(parts, **options))
            except _Reached as reached:
                rows: Tensor = reached.args[0]
                return rows
        raise ValueError("transformers never called the language model")


class _Reached(Exception):
    pass


def kind_of(part: Part) -> str:
    kinds = {str: "text", Image: "image", Frames: "video", Sound: "audio"}
    return next(name for kind, name in kinds.items() if isinstance(part, kind))


def metadata_of(clip: Frames) -> dict[str, Any]:
    count = len(clip.images)
    times = {"fps": clip.fps, "duration": count / clip.fps}
    return times | {"total_num_frames": count, "frames_indices": list(range(count))}
