"""How `chiasm serve` spreads models, encoders and decoders over this machine's GPUs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from chiasm.decoder.engine.device import engine_device
from chiasm.models.checkpoint.files import Checkpoint
from chiasm.runtime.errors import StartupError
from chiasm.runtime.host import nvidia
from chiasm.runtime.settings import (
    GIB,
    RESERVED_GPU_FRACTION,
    SHARED_ENCODER_FRACTION,
    engine_fraction,
)
from chiasm.tools.launcher.settings import ServeSettings

CONTEXT_BYTES = 0.6 * GIB  # what CUDA itself takes in each process; no share counts it
LEAST_ENCODER_BYTES = 2 * GIB  # for a tower, and a batch of one large image
LEAST_ENGINE_BYTES = GIB


@dataclass(frozen=True)
class Placement:
    """Each replica's CUDA_VISIBLE_DEVICES, and the settings that make them all fit. A model on the
    CPU has none."""

    encoders: list[str]
    decoders: list[str]
    settings: ServeSettings
    is_shared: bool = False  # whether other models may be on its GPUs


def usable_gpus(settings: ServeSettings) -> list[str]:
    """The GPUs that the services may use, found without torch, which the launcher never imports."""
    if engine_device(settings.decoder_device) == "cpu":
        return []
    if (gpus := nvidia.visible_gpus()) is None:
        gpus = [str(index) for index in range(nvidia.num_gpus())]
    if not gpus:
        raise nvidia.no_gpu("--decoder-device", settings.decoder_device)
    return gpus


def share_out(
    models: Sequence[ServeSettings],
    gpus: Sequence[str],
    measure: Callable[[], Mapping[str, nvidia.Memory]],
) -> list[Placement]:
    """Each model gets GPUs of its own if there are enough. If not, they share by memory."""
    placements = list(map(_on_cpu, models))
    wanting = {n: model for n, model in enumerate(models) if gpus and model.decoder_device != "cpu"}
    if not wanting:
        return placements
    memories, needs = measure(), [model.num_workers for model in wanting.values()]
    if len(wanting) == 1:
        placed = [_place(model, gpus, memories) for model in wanting.values()]
    elif sum(needs) > len(gpus):
        placed = _place_together(list(wanting.values()), gpus, memories)
    else:
        placed, left, spare = [], list(gpus), len(gpus) - sum(needs)
        for model, need in zip(wanting.values(), needs, strict=True):
            for_encoders = min(spare, model.encoders)
            spare -= for_encoders
            placed.append(_place(model, left[: need + for_encoders], memories))
            del left[: need + for_encoders]
    for index, placement in zip(wanting, placed, strict=True):
        placements[index] = placement
    return placements


def _on_cpu(settings: ServeSettings) -> Placement:
    if settings.encoder_device == "auto":  # or it might pick a GPU's dtype, unlike the engine
        settings = settings.model_copy(update={"encoder_device": "cpu"})
    return Placement([], [], settings)


def _place(
    settings: ServeSettings, gpus: Sequence[str], memories: Mapping[str, nvidia.Memory]
) -> Placement:
    """Decoders and then prefillers fill the GPUs from the first, and encoders from the last."""
    size = settings.workers_per_decoder
    if size > len(gpus):
        raise StartupError(f"a decoder needs {size} GPUs, and this machine has {len(gpus)}")
    groups = [gpus[first : first + size] for first in range(0, len(gpus) - size + 1, size)]
    # A single decoder sees them all, since --engine-args may ask for more.
    decoders = (
        [gpus]
        if settings.num_engines == 1
        else (groups * settings.num_engines)[: settings.num_engines]
    )
    if settings.encoder_device == "auto":
        last_first = gpus[::-1]
        encoders: list[Sequence[str]] = [
            [last_first[n % len(gpus)]] for n in range(settings.encoders)
        ]
    else:  # --encoder-device picks among all of them
        encoders = [gpus] * settings.encoders

    known = {gpu: memory for gpu, memory in memories.items() if gpu in gpus}
    share = _encoder_share(settings, known)
    encoders_on = {gpu: sum(gpu in own for own in encoders) for gpu in gpus}
    num_engines = math.ceil(settings.num_engines / len(groups))
    engines = engine_fraction(share * max(encoders_on.values()), num_engines)
    if not settings.gpu_memory_utilization:
        for gpu in known.keys() & set(gpus[: size * min(settings.num_engines, len(groups))]):
            engines = min(
                engines, _free_share(gpu, known[gpu], share, encoders_on[gpu], num_engines)
            )
    fitted = {
        "encoder_gpu_memory_fraction": share,
        "gpu_memory_utilization": settings.gpu_memory_utilization or engines,
    }
    return Placement(
        list(map(",".join, encoders)),
        list(map(",".join, decoders)),
        settings.model_copy(update=fitted),
    )


def _free_share(
    gpu: str, memory: nvidia.Memory, encoder_share: float, num_encoders: int, num_engines: int
) -> float:
    """The largest share of this GPU that each engine can take. vLLM's share is of the whole card,
    and if that much is not free it takes all that is, which the encoders may need later."""
    others = num_encoders * encoder_share * memory.total
    left = (memory.free - others - (num_encoders + num_engines) * CONTEXT_BYTES) / num_engines
    if left < LEAST_ENGINE_BYTES:
        raise StartupError(
            f"GPU {gpu} has {memory.free / GIB:.1f} of {memory.total / GIB:.1f} GiB free, which "
            "leaves no room for the engine; stop what else uses it, or set CUDA_VISIBLE_DEVICES"
        )
    return math.floor(100 * left / memory.total) / 100


def _encoder_share(settings: ServeSettings, memories: Mapping[str, nvidia.Memory]) -> float:
    least = max((LEAST_ENCODER_BYTES / memory.total for memory in memories.values()), default=0)
    usual = max(SHARED_ENCODER_FRACTION, min(0.5, round(least, 2)))
    return settings.encoder_gpu_memory_fraction or usual


def _place_together(
    models: Sequence[ServeSettings], gpus: Sequence[str], memories: Mapping[str, nvidia.Memory]
) -> list[Placement]:
    """The largest model first, each worker on the GPU that has most left. An engine gets room for
    its weights and an equal part of the rest, unless --gpu-memory-utilization says how much."""
    if unknown := [gpu for gpu in gpus if gpu not in memories]:
        raise StartupError(f"the models must share GPUs, but the memory of {unknown[0]} is unknown")
    cards = {gpu: memories[gpu] for gpu in gpus}
    left = {gpu: card.free - RESERVED_GPU_FRACTION * card.total for gpu, card in cards.items()}
    num_growing = dict.fromkeys(gpus, 0)  # the workers that take a part of the rest
    weights = [
        Checkpoint(m.model).weight_bytes / (m.tensor_parallel_size * m.pipeline_parallel_size)
        for m in models
    ]

    def take(count: int, fraction: float | None, num_bytes: float = 0) -> list[str]:
        if count > len(gpus):
            raise StartupError(f"a decoder needs {count} GPUs, and this machine has {len(gpus)}")
        chosen = sorted(sorted(gpus, key=lambda gpu: -left[gpu])[:count], key=gpus.index)
        for gpu in chosen:
            left[gpu] -= CONTEXT_BYTES + (fraction * cards[gpu].total if fraction else num_bytes)
            num_growing[gpu] += not fraction
        return chosen

    engines = {}
    for n in sorted(range(len(models)), key=lambda n: -weights[n]):
        claim = (models[n].workers_per_decoder, models[n].gpu_memory_utilization, weights[n])
        engines[n] = [take(*claim) for _ in range(models[n].num_engines)]
    shares = [_encoder_share(model, cards) for model in models]
    encoders = [
        ["" if model.encoder_device == "cpu" else take(1, share)[0] for _ in range(model.encoders)]
        for model, share in zip(models, shares, strict=True)
    ]
    for gpu in gpus:
        if (lack := num_growing[gpu] * LEAST_ENGINE_BYTES - left[gpu]) > 0:
            raise StartupError(
                f"the models need {sum(m.num_workers for m in models)} GPUs, and do not fit on "
                f"{len(gpus)}: GPU {gpu} lacks {lack / GIB:.1f} GiB; serve fewer or smaller ones, "
                "or give one `decoder_device: cpu` in --models"
            )
    placements = []
    for n, model in enumerate(models):
        own = {gpu for engine in engines[n] for gpu in engine}
        fraction = model.gpu_memory_utilization or min(
            math.floor(1000 * (weights[n] + left[gpu] / num_growing[gpu]) / cards[gpu].total) / 1000
            for gpu in own
        )
        fitted = {"encoder_gpu_memory_fraction": shares[n], "gpu_memory_utilization": fraction}
        decoders = list(map(",".join, engines[n]))
        placements.append(Placement(encoders[n], decoders, model.model_copy(update=fitted), True))
    return placements
