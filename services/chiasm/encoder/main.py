import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from chiasm.cache.connection import RedisConnection
from chiasm.cache.store import CacheStore
from chiasm.encoder.batcher import Batcher
from chiasm.encoder.generic import load_generic_tower
from chiasm.encoder.layouts import Layouts
from chiasm.encoder.model import EncoderModel
from chiasm.encoder.service import EncoderService
from chiasm.encoder.settings import EncoderOptions, EncoderSettings
from chiasm.models import identity
from chiasm.models.checkpoint.files import Checkpoint
from chiasm.models.family import Family, NativeFamily
from chiasm.models.registry import is_tuned, load_native
from chiasm.runtime.errors import InvalidRequest
from chiasm.runtime.host.cores import needing_cores
from chiasm.runtime.telemetry.metrics import serve_metrics
from chiasm.runtime.watchdog import unless_stalled
from chiasm.wire.rpc.server import RpcServer, Service
from chiasm.wire.types import UnitShape
from chiasm.wire.v1 import encoder_pb2
from chiasm.wire.v1.peer_pb2 import DescribeResponse

log = logging.getLogger(__name__)

CONTRACT = encoder_pb2.DESCRIPTOR.services_by_name["EncoderService"]
LARGE_PHOTO = (4096, 4096)
GPU_BATCH_PATCHES = 32768
GPU_DEPTH = 2  # one batch is copied while another is computed
CPU_BATCH_PATCHES = 2048  # more gains a CPU nothing, and makes small requests wait longer


@dataclass(frozen=True)
class _Loaded:
    family: Family
    shared: Checkpoint  # the files to hand out
    model: EncoderModel | None  # None for a model that takes only text
    layouts: Layouts | None = None
    tower_tensors: Sequence[str] = ()


async def run(settings: EncoderSettings) -> None:
    serve_metrics(settings.host, settings.metrics_port)
    await RpcServer("encoder", CONTRACT, settings, settings.port).run(load(settings))


@asynccontextmanager
async def load(options: EncoderOptions) -> AsyncIterator[Service]:
    # The current device and the thread count belong to a thread, so one thread does all of it.
    tower_thread = ThreadPoolExecutor(1, "tower")
    async with RedisConnection.open(options) as redis, AsyncExitStack() as held:
        checkpoint = await asyncio.to_thread(Checkpoint, options.model, options.revision)
        if is_tuned(checkpoint, options.encoder_impl):
            loading = tower_thread.submit(_load_tuned, checkpoint, options)
        else:
            folder = Path(held.enter_context(TemporaryDirectory(prefix="chiasm-tower-")))
            loading = tower_thread.submit(_load_generic, folder, checkpoint, options)
        loaded = await asyncio.wrap_future(loading)
        family, model, files = loaded.family, loaded.model, loaded.shared.shared_files()
        description = await asyncio.to_thread(_describe, checkpoint, loaded, options)
        if model is None:
            log.warning("this model takes only text, so it needs no encoder")
            yield Service(description, _refuse, model_files=files)
            return

        limits = ([psutil.Process()], options.stall_timeout, model.on_gpu)
        batcher = Batcher(
            needing_cores()(model.start),
            tower_thread,
            family.vision.patch_size if isinstance(family, NativeFamily) else 0,
            _max_patches(model, options),
            guard=lambda batch: unless_stalled(batch, "the tower", *limits),
        )
        store = CacheStore(redis, options)
        service = EncoderService(family, description, batcher, store, loaded.layouts)
        run_batches = partial(batcher.run, GPU_DEPTH if model.on_gpu else 1)
        yield Service(description, service.handle, run_batches, model_files=files)


async def _refuse(stream: object) -> None:
    raise InvalidRequest("This model takes only text.", code="unsupported_media")


def _max_patches(model: EncoderModel, options: EncoderOptions) -> int:
    return options.max_batch_patches or (GPU_BATCH_PATCHES if model.on_gpu else CPU_BATCH_PATCHES)


def full_batch(family: NativeFamily, max_patches: int) -> list[UnitShape]:
    """The largest unit, as often as it fits, and smaller ones in the room that is left."""
    units: list[UnitShape] = []
    room = max_patches
    for size in (LARGE_PHOTO, (1024, 1024), (256, 256)):
        unit = family.media.plan_image(size).layout.units[0]
        num_patches = unit.num_patches(family.vision.patch_size)
        count = max(room // num_patches, 0 if units else 1)
        units += [unit] * count
        room -= count * num_patches
    return units


def _load_tuned(checkpoint: Checkpoint, options: EncoderOptions) -> _Loaded:
    family = load_native(checkpoint)
    model = EncoderModel.load(checkpoint, family, options)
    if model.on_gpu:
        model.warm_up(full_batch(family, _max_patches(model, options)))
    return _Loaded(family, checkpoint, model)


def _load_generic(folder: Path, checkpoint: Checkpoint, options: EncoderOptions) -> _Loaded:
    loaded = load_generic_tower(folder, checkpoint, options)
    family, shared, tower = loaded.described.family, loaded.described.shared, loaded.tower
    if tower is None:
        return _Loaded(family, shared, None)
    return _Loaded(family, shared, EncoderModel(tower), Layouts(tower.layout), tower.tensors)


def _describe(checkpoint: Checkpoint, loaded: _Loaded, options: EncoderOptions) -> DescribeResponse:
    description = identity.origin(checkpoint, loaded.family)
    description.config_id = identity.config_id(loaded.family)
    description.max_queued_bytes = options.max_queued_bytes
    if model := loaded.model:
        description.dtype, description.encoder_device = model.dtype, model.device
        description.fingerprint = identity.embedding_fingerprint(
            checkpoint, loaded.family, model.dtype, loaded.tower_tensors
        )
    return description
