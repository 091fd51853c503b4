import asyncio
import logging
import os
import resource
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from functools import partial
from pathlib import Path
from typing import Any

import torch
from vllm import AsyncEngineArgs
from vllm.platforms import current_platform

from chiasm.decoder.cluster.nodes import takes_requests
from chiasm.decoder.cluster.rendezvous import meet
from chiasm.decoder.engine.arguments import parallel_args
from chiasm.decoder.engine.engine import Engine
from chiasm.decoder.engine.folder import engine_folder
from chiasm.decoder.engine.standby import dismiss_standby
from chiasm.decoder.engine.worker_node import WorkerNode
from chiasm.decoder.model import EngineModel, prepare_model
from chiasm.decoder.service import DecoderService
from chiasm.decoder.settings import DecoderSettings
from chiasm.decoder.staging.area import StagingArea
from chiasm.decoder.staging.engine_link import serve_schedulers
from chiasm.decoder.staging.stager import Stager
from chiasm.models.checkpoint.files import Checkpoint
from chiasm.models.generic.profile import GenericFamily
from chiasm.runtime.errors import Unavailable
from chiasm.runtime.host.nvidia import no_gpu
from chiasm.runtime.telemetry.metrics import serve_metrics
from chiasm.wire.rpc.server import RpcServer, Service
from chiasm.wire.v1 import decoder_pb2
from chiasm.wire.v1.peer_pb2 import DescribeResponse

log = logging.getLogger(__name__)

CONTRACT = decoder_pb2.DESCRIPTOR.services_by_name["DecoderService"]


async def run(settings: DecoderSettings) -> None:
    require_device(settings)
    serve_metrics(settings.host, settings.metrics_port)
    if not takes_requests(parallel_args(settings)):
        await RpcServer("decoder-worker", CONTRACT, settings, settings.port).run(
            _load_worker(settings)
        )
    else:
        await RpcServer(settings.peer_role, CONTRACT, settings, settings.port).run(load(settings))


def require_device(options: DecoderSettings) -> None:
    """Counting devices does not initialise CUDA, which would take memory on one."""
    if not current_platform.is_cpu() and not torch.cuda.device_count():
        raise no_gpu("--decoder-device", options.decoder_device)


@asynccontextmanager
async def load(options: DecoderSettings) -> AsyncIterator[Service]:
    """The slow steps run in threads, so that health checks are answered meanwhile."""
    async with StagingArea.open(options) as area, _prepare(options) as model:
        stager, folder = Stager(area), Path(model.args.model)
        with closing(await asyncio.to_thread(Engine, model.args, model.adapters)) as engine:
            await engine.warm_up()
            description = await asyncio.to_thread(model.description)
            description.max_model_len = engine.max_model_len
            if engine.pooling:
                description.pooling.CopyFrom(engine.pooling)
            description.takes_transfers = options.role == "decode"
            description.adapters.extend(adapter.name for adapter in model.adapters)
            service = DecoderService(model, description, engine, stager, options)
            async with serve_schedulers(
                folder, stager.serve_claim, service.remote_prefill.note_declined
            ):
                # Ranks on other nodes may not be up yet, and a step needs them all.
                if isinstance(model.family, GenericFamily) and model.args.data_parallel_size == 1:
                    await engine.try_text()
                watch = partial(engine.watch, options.stall_timeout)
                yield Service(
                    description,
                    service.handle,
                    watch,
                    linger=engine.until_all_idle,
                    model_files=model.shared.shared_files(),
                )


@asynccontextmanager
async def _load_worker(options: DecoderSettings) -> AsyncIterator[Service]:
    async def refuse(stream: Any) -> None:
        raise Unavailable("Only the first node of a decoder takes requests.")

    dismiss_standby()  # this node runs no engine
    async with _prepare(options) as model:
        with closing(await asyncio.to_thread(WorkerNode, model.args)) as node:
            yield Service(DescribeResponse(), refuse, node.watch, drains_with_others=True)


@asynccontextmanager
async def _prepare(options: DecoderSettings) -> AsyncIterator[EngineModel]:
    checkpoint = await asyncio.to_thread(Checkpoint, options.model, options.revision)
    with engine_folder(checkpoint) as folder:
        model = await asyncio.to_thread(prepare_model, folder, checkpoint, options)
        args = model.args
        _check_surroundings(options, args)
        await meet(args.node_rank, args.nnodes, args.master_addr, args.master_port)
        log.info("starting vLLM in %s", args.dtype)
        yield model


def _check_surroundings(options: DecoderSettings, args: AsyncEngineArgs) -> None:
    """Warns of faults in the machine's set-up that make the engine slow."""
    if (folder := options.compile_cache_dir) and not os.access(folder, os.W_OK):
        log.warning("cannot write to --compile-cache-dir %s, so vLLM uses its own", folder)
    if args.nnodes > 1 and os.path.exists("/dev/infiniband"):
        _, most = resource.getrlimit(resource.RLIMIT_MEMLOCK)
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (most, most))
        if most != resource.RLIM_INFINITY:
            log.warning("RDMA may fail with %d bytes of locked memory; lift `ulimit -l`", most)
