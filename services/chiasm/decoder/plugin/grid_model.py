"""The model classes for Qwen: positions from each picture's grid, deepstack, and hybrid layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.model_executor.models.interfaces import HasInnerState, IsHybrid, SupportsMRoPE
from vllm.sequence import IntermediateTensors

from chiasm.decoder.plugin.model import ChiasmLanguageModel, language_class


class ChiasmGridModel(ChiasmLanguageModel, SupportsMRoPE):
    """A model with M-RoPE and deepstack. An embedding row holds the input embedding, and then one
    deepstack level for each of the first layers, which is added to that layer's output."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        width = self.config.hidden_size
        num_levels = self._settings["embedding_width"] // width - 1
        if not get_pp_group().is_first_rank:
            num_levels = 0
        elif self.language_model.model.end_layer < num_levels:
            raise ValueError(f"the first pipeline stage must hold at least {num_levels} layers")
        # Allocated once, since CUDA graphs replay its address.
        num_tokens = vllm_config.scheduler_config.max_num_batched_tokens
        self._levels = torch.zeros(num_levels, num_tokens, width)
        self._num_filled_rows = 0

    def get_mrope_input_positions(
        self, input_tokens: Sequence[int], mm_features: Sequence[Any]
    ) -> tuple[Tensor, int]:
        """Each token's time, row and column, and how far later tokens' positions run ahead."""
        pictures = [(f.mm_position.offset, *f.data["grid"].data.tolist()) for f in mm_features]
        return grid_positions(len(input_tokens), pictures)

    def embed_input_ids(
        self,
        input_ids: Tensor,
        multimodal_embeddings: Any = None,
        *,
        is_multimodal: Tensor | None = None,
    ) -> Tensor:
        self._levels[:, : self._num_filled_rows].zero_()
        self._num_filled_rows = 0
        inputs: Tensor = self.language_model.embed_input_ids(input_ids)
        if multimodal_embeddings is None or len(multimodal_embeddings) == 0:
            return inputs
        assert is_multimodal is not None
        rows = torch.cat(list(multimodal_embeddings)).unflatten(1, (-1, inputs.shape[1]))
        places = is_multimodal.nonzero().flatten().to(inputs.device, non_blocking=True)
        inputs[places] = rows[:, 0]
        if len(self._levels):
            self._levels[:, places] = rows[:, 1:].transpose(0, 1)
            self._num_filled_rows = len(inputs)
        return inputs

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: object,
    ) -> Any:
        if not len(self._levels):
            return super().forward(input_ids, positions, intermediate_tensors, inputs_embeds)
        levels = self._levels[:, : positions.shape[-1]]
        deepstack = {f"deepstack_input_embeds_{index}": rows for index, rows in enumerate(levels)}
        return self.language_model.model(
            input_ids,
            positions,
            intermediate_tensors,
            inputs_embeds,
            deepstack_input_embeds=IntermediateTensors(deepstack),
        )


class ChiasmHybridModel(ChiasmGridModel, HasInnerState, IsHybrid):
    """A model with linear attention. vLLM sizes that state before there is an instance, so the
    class methods delegate to its own Qwen3.5 class."""

    @classmethod
    def get_mamba_state_dtype_from_config(cls, vllm_config: VllmConfig) -> Any:
        return _hybrid_class().get_mamba_state_dtype_from_config(vllm_config)

    @classmethod
    def get_mamba_state_shape_from_config(cls, vllm_config: VllmConfig) -> Any:
        return _hybrid_class().get_mamba_state_shape_from_config(vllm_config)

    @classmethod
    def get_mamba_state_copy_func(cls) -> Any:
        return _hybrid_class().get_mamba_state_copy_func()


def _hybrid_class() -> Any:
    return language_class("qwen3_5:Qwen3_5ForCausalLM")


def grid_positions(num_tokens: int, pictures: Sequence[tuple[int, ...]]) -> tuple[Tensor, int]:
    """M-RoPE positions, [3, tokens], and the shift of the tokens that follow. Each picture is
    (offset, rows, columns), and advances the position by its longer side."""
    positions = torch.arange(num_tokens).repeat(3, 1)
    shift, ends, shifts = 0, [0], [0]
    for offset, rows, columns in pictures:
        cells = torch.arange(rows * columns)
        places = torch.stack([torch.zeros_like(cells), cells // columns, cells % columns])
        positions[:, offset : offset + len(cells)] = offset + places
        shift += max(rows, columns) - len(cells)
        ends.append(offset + len(cells))
        shifts.append(shift)
    # Every token is moved by the pictures that end before it.
    lengths = torch.tensor([*ends, num_tokens]).diff()
    return positions + torch.tensor(shifts).repeat_interleave(lengths), shift
