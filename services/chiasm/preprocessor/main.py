from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

from chiasm.cache.connection import RedisConnection
from chiasm.cache.store import CacheStore
from chiasm.models import identity
from chiasm.models.from_peers import open_checkpoint, own_checkpoint
from chiasm.models.registry import load_family
from chiasm.preprocessor.fetch.fetcher import Fetcher
from chiasm.preprocessor.service import PreprocessorService
from chiasm.preprocessor.settings import PreprocessorSettings
from chiasm.preprocessor.stages.call import Resources
from chiasm.preprocessor.stages.encoders import Encoders
from chiasm.preprocessor.workers.pool import DecodeWorkers
from chiasm.runtime.budget import Budget
from chiasm.runtime.host.machine import num_cores
from chiasm.runtime.telemetry.metrics import serve_metrics
from chiasm.wire.rpc.pool import Pool
from chiasm.wire.rpc.server import RpcServer, Service
from chiasm.wire.rpc.tls import PeerTls
from chiasm.wire.v1 import preprocessor_pb2
from chiasm.wire.v1.peer_pb2 import DescribeResponse

CONTRACT = preprocessor_pb2.DESCRIPTOR.services_by_name["PreprocessorService"]
MAX_DEFAULT_WORKERS = 8


async def run(settings: PreprocessorSettings) -> None:
    serve_metrics(settings.host, settings.metrics_port)
    await RpcServer("preprocessor", CONTRACT, settings, settings.port).run(load(settings))


@asynccontextmanager
async def load(settings: PreprocessorSettings) -> AsyncIterator[Service]:
    own = await own_checkpoint(settings)
    async with open_checkpoint(settings, own, "encoder", settings.encoder_peers) as checkpoint:
        family = load_family(checkpoint)
    config_id = identity.config_id(family)
    expected = DescribeResponse(role="encoder", config_id=config_id)
    encoders = Pool(settings.encoder_peers, expected, tls=PeerTls.of(settings))
    num_workers = settings.decode_workers or min(num_cores(), MAX_DEFAULT_WORKERS)
    async with RedisConnection.open(settings) as redis, Fetcher.open(settings) as fetcher:
        with closing(DecodeWorkers(num_workers, settings.decode_timeout)) as workers:
            shared = Resources(
                family=family,
                options=settings,
                fetcher=fetcher,
                store=CacheStore(redis, settings),
                workers=workers,
                encoders=Encoders(encoders),
                backlog_tokens=Budget(settings.max_backlog_tokens, "max-backlog-tokens"),
                pixel_bytes=Budget(settings.max_pixel_bytes, "max-pixel-bytes"),
            )
            async with encoders.running():
                description = DescribeResponse(config_id=config_id)
                yield Service(
                    description,
                    PreprocessorService(shared).handle,
                    current=shared.encoders.describe,
                )
