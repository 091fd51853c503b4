import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial

import psutil

from chiasm.cache.connection import RedisConnection
from chiasm.cache.store import CacheStore
from chiasm.encoder.batcher import Batcher
from chiasm.encoder.model import EncoderModel
from chiasm.encoder.service import EncoderService
from chiasm.encoder.settings import EncoderOptions, EncoderSettings
from chiasm.models import identity
from chiasm.models.checkpoint.files import Checkpoint
from chiasm.models.family import Family
from chiasm.models.registry import load_family
from chiasm.runtime.host.cores import needing_cores
from chiasm.runtime.telemetry.metrics import serve_metrics
from chiasm.runtime.watchdog import unless_stalled
from chiasm.wire.rpc.server import RpcServer, Service
from chiasm.wire.types import UnitShape
from chiasm.wire.v1 import encoder_pb2
from chiasm.wire.v1.peer_pb2 import DescribeResponse

CONTRACT = encoder_pb2.DESCRIPTOR.services_by_name["EncoderService"]
LARGE_PHOTO = (4096, 4096)
GPU_BATCH_PATCHES = 32768
GPU_DEPTH = 2  # one batch is copied while another is computed
CPU_BATCH_PATCHES = 2048  # more gains a CPU nothing, and makes small requests wait longer


async def run(settings: EncoderSettings) -> None:
    serve_metrics(settings.host, settings.metrics_port)
    await RpcServer("encoder", CONTRACT, settings, settings.port).run(load(settings))


@asynccontextmanager
async def load(options: EncoderOptions) -> AsyncIterator[Service]:
    # The current device and the thread count belong to a thread, so one thread does all of it.
    tower_thread = ThreadPoolExecutor(1, "tower")
    async with RedisConnection.open(options) as redis:
        checkpoint = await asyncio.to_thread(Checkpoint, options.model, options.revision)
        family, model, description = await asyncio.wrap_future(
            tower_thread.submit(_load_model, checkpoint, options)
        )
        max_patches = options.max_batch_patches or (
            GPU_BATCH_PATCHES if model.on_gpu else CPU_BATCH_PATCHES
        )
        if model.on_gpu:
            shapes = full_batch(family, max_patches)
            await asyncio.wrap_future(tower_thread.submit(model.warm_up, shapes))
        limits = ([psutil.Process()], options.stall_timeout, model.on_gpu)
        batcher = Batcher(
            needing_cores()(model.start),
            tower_thread,
            family.vision.patch_size,
            max_patches,
            guard=lambda batch: unless_stalled(batch, "the tower", *limits),
        )
        service = EncoderService(family, description, batcher, CacheStore(redis, options))
        run_batches = partial(batcher.run, GPU_DEPTH if model.on_gpu else 1)
        yield Service(
            description, service.handle, run_batches, model_files=checkpoint.shared_files()
        )


def full_batch(family: Family, max_patches: int) -> list[UnitShape]:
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


def _load_model(
    checkpoint: Checkpoint, options: EncoderOptions
) -> tuple[Family, EncoderModel, DescribeResponse]:
    family = load_family(checkpoint)
    model = EncoderModel.load(checkpoint, family, options)
    description = DescribeResponse(
        config_id=identity.config_id(family),
        fingerprint=identity.embedding_fingerprint(checkpoint, family, model.dtype),
        dtype=model.dtype,
        encoder_device=model.device,
        max_queued_bytes=options.max_queued_bytes,
    )
    description.MergeFrom(identity.origin(checkpoint))
    return family, model, description
