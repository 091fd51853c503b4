"""What is particular to a model that embeds or scores."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch
from vllm import PoolingParams
from vllm.model_executor.model_loader import get_model_cls
from vllm.model_executor.models.interfaces import supports_score_template

from chiasm.runtime.digest import digest
from chiasm.runtime.errors import RequestError, StartupError
from chiasm.runtime.settings import MIB
from chiasm.wire.v1 import decoder_pb2 as pb
from chiasm.wire.v1.peer_pb2 import PoolingModel

TASKS = ("embed", "token_embed", "classify")
MESSAGE_BYTES = MIB


def describe_pooling(config: Any, supported_tasks: tuple[str, ...]) -> PoolingModel:
    """Takes a ModelConfig. Refuses a model that none of our routes could serve."""
    task, settings = config.get_pooling_task(supported_tasks), config.hf_config
    if task not in TASKS:
        raise StartupError(f"the model's task is {task}, and only {', '.join(TASKS)} are served")
    if task == "classify" and (count := config.hf_text_config.num_labels) != 1:
        raise StartupError(f"the model has {count} labels, and only a reranker's one is served")
    if supports_score_template(get_model_cls(config)):
        raise StartupError("vLLM writes this reranker's prompts in code, which is not supported")
    return PoolingModel(
        task=task,
        takes_pairs=config.use_sep_token,
        needs_template=hasattr(settings, "classifier_from_token"),
        lowercases=bool((config.encoder_config or {}).get("do_lower_case")),
        settings_id=digest(repr(sorted(asdict(config.pooler_config).items()))).hex(),
    )


def pooling_params(
    task: Any, options: pb.PoolingOptions, num_tokens: int, *, takes_types: bool
) -> PoolingParams:
    extra = {}
    if takes_types and options.HasField("second_start"):
        extra["compressed_token_type_ids"] = (options.second_start, num_tokens)
    return PoolingParams(
        task=task,
        dimensions=options.dimensions or None,
        use_activation=options.use_activation if options.HasField("use_activation") else None,
        extra_kwargs=extra,
    )


def pooled_messages(output: Any) -> Iterator[pb.Pooled]:
    rows = torch.atleast_2d(output.outputs.data).float()
    if not rows.isfinite().all():
        raise RequestError("The model's output is not finite.", code="non_finite_embedding")
    parts = rows.split(max(1, MESSAGE_BYTES // (4 * rows.shape[1])))
    for number, part in enumerate(parts, 1):
        yield pb.Pooled(
            values=part.numpy().astype("<f4").tobytes(),
            width=rows.shape[1],
            is_last=number == len(parts),
            num_cached_tokens=output.num_cached_tokens,
        )
