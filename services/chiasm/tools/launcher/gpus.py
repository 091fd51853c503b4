"""How `chiasm serve` spreads encoders and decoders over this machine's GPUs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from chiasm.decoder.engine.device import engine_device
from chiasm.runtime.errors import StartupError
from chiasm.runtime.host import nvidia
from chiasm.runtime.settings import GIB, SHARED_ENCODER_FRACTION, engine_fraction
from chiasm.tools.launcher.settings import ServeSettings

CONTEXT_BYTES = 0.6 * GIB  # what CUDA itself takes in each process; no share counts it
LEAST_ENCODER_BYTES = 2 * GIB  # for a tower, and a batch of one large image
LEAST_ENGINE_BYTES = GIB


@dataclass(frozen=True)
class Placement:
    """Each replica's CUDA_VISIBLE_DEVICES, and the settings that make them all fit."""

    encoders: list[str]
    decoders: list[str]
    settings: ServeSettings


def usable_gpus(settings: ServeSettings) -> list[str]:
    """The GPUs that the services may use, found without torch, which the launcher never imports."""
    if engine_device(settings.decoder_device) == "cpu":
        return []
    if (gpus := nvidia.visible_gpus()) is None:
        gpus = [str(index) for index in range(nvidia.num_gpus())]
    if not gpus:
        raise nvidia.no_gpu("--decoder-device", settings.decoder_device)
    return gpus


def place(
    settings: ServeSettings,
    gpus: Sequence[str],
    memories: Mapping[str, nvidia.Memory] | None = None,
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

    known = {gpu: memory for gpu, memory in (memories or {}).items() if gpu in gpus}
    least = max((LEAST_ENCODER_BYTES / memory.total for memory in known.values()), default=0)
    share = settings.encoder_gpu_memory_fraction or max(
        SHARED_ENCODER_FRACTION, min(0.5, round(least, 2))
    )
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
