import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from vllm import AsyncEngineArgs

from chiasm.decoder.engine import Engine
from chiasm.decoder.engine_args import build_engine_args, parse_engine_args
from chiasm.decoder.engine_link import serve_schedulers
from chiasm.decoder.folder import write_engine_folder
from chiasm.decoder.handover import Handover
from chiasm.decoder.service import DecoderService
from chiasm.decoder.settings import DecoderOptions, DecoderSettings
from chiasm.decoder.staging import StagingArea
from chiasm.decoder.worker_node import WorkerNode
from chiasm.errors import Unavailable
from chiasm.models import identity
from chiasm.models.adapters import Adapter, load_adapters
from chiasm.models.checkpoint import Checkpoint
from chiasm.models.family import Family
from chiasm.models.registry import load_family
from chiasm.rpc.server import RpcServer, Service
from chiasm.telemetry.metrics import serve_metrics
from chiasm.v1 import decoder_pb2
from chiasm.v1.peer_pb2 import DescribeResponse

log = logging.getLogger(__name__)

CONTRACT = decoder_pb2.DESCRIPTOR.services_by_name["DecoderService"]


async def run(settings: DecoderSettings) -> None:
    serve_metrics(settings.host, settings.metrics_port)
    if parse_engine_args(settings.engine_args).node_rank:
        await RpcServer("decoder-worker", CONTRACT, settings, settings.port).run(
            _load_worker(settings)
        )
    else:
        await RpcServer("decoder", CONTRACT, settings, settings.port).run(load(settings))


@asynccontextmanager
async def load(options: DecoderOptions) -> AsyncIterator[Service]:
    """The slow steps run in threads, so that health checks are answered meanwhile."""
    async with StagingArea.open(options) as area, _prepare(options) as prepared:
        checkpoint, family, args, adapters = prepared
        description = await asyncio.to_thread(_describe, checkpoint, family, args.dtype)
        handover, folder = Handover(area), Path(args.model)
        with closing(await asyncio.to_thread(Engine, args, adapters)) as engine:
            await engine.warm_up()
            description.max_model_len = engine.max_model_len
            description.adapters.extend(adapter.name for adapter in adapters)
            service = DecoderService(family, description, engine, handover, options)
            async with serve_schedulers(folder, handover.serve_claim):
                yield Service(
                    description, service.handle, partial(engine.watch, options.stall_timeout)
                )


@asynccontextmanager
async def _load_worker(options: DecoderOptions) -> AsyncIterator[Service]:
    async def refuse(stream: Any) -> None:
        raise Unavailable("Only the first node of a decoder takes requests.")

    async with _prepare(options) as (_, _, args, _):
        with closing(await asyncio.to_thread(WorkerNode, args)) as node:
            yield Service(DescribeResponse(), refuse, node.watch, drains_with_others=True)


@asynccontextmanager
async def _prepare(
    options: DecoderOptions,
) -> AsyncIterator[tuple[Checkpoint, Family, AsyncEngineArgs, list[Adapter]]]:
    with TemporaryDirectory(prefix="chiasm-engine-") as folder:
        checkpoint = await asyncio.to_thread(Checkpoint, options.model, options.revision)
        family = load_family(checkpoint)
        names = options.served_model_name or [options.model]
        adapters = await asyncio.to_thread(load_adapters, options.lora_modules, family, names)
        args = build_engine_args(options, family, Path(folder), adapters)
        await asyncio.to_thread(write_engine_folder, Path(folder), checkpoint, family)
        log.info("starting vLLM in %s", args.dtype)
        yield checkpoint, family, args, adapters


def _describe(checkpoint: Checkpoint, family: Family, dtype: str) -> DescribeResponse:
    return DescribeResponse(
        config_id=identity.config_id(family),
        tokenizer_id=identity.tokenizer_id(checkpoint, family),
        weights_id=identity.weights_id(checkpoint),
        fingerprint=identity.embedding_fingerprint(checkpoint, family, dtype),
        dtype=dtype,
        on_demand=True,
    )
