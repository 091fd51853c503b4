"""One variant's life in a gateway: getting its files, following its pools, and draining.

Which weights to expect follows from the gateway's own settings, never from a peer's word: a sample
of every tensor for a folder, the id and commit for the hub, or with --model-from-peers the model
and revision that a decoder was given.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, nullcontext
from functools import partial

from chiasm.gateway.fleet.models_file import Listed
from chiasm.gateway.pipeline.pipeline import Pipeline
from chiasm.gateway.prompt.model import ServedModel
from chiasm.gateway.settings import GatewaySettings
from chiasm.models.checkpoint.files import Checkpoint
from chiasm.models.from_peers import open_checkpoint, own_checkpoint
from chiasm.models.identity import expected_weights
from chiasm.runtime.concurrency import InFlight
from chiasm.runtime.errors import StartupError, Unavailable
from chiasm.runtime.host.allocator import collect_and_freeze
from chiasm.wire.rpc.pool import Owner, Pool
from chiasm.wire.rpc.tls import PeerTls
from chiasm.wire.v1.peer_pb2 import DescribeResponse

log = logging.getLogger(__name__)

RETRY_INTERVAL_S = 10
# One model at a time, since loading a tokenizer takes several times the memory that it keeps.
_loader = ThreadPoolExecutor(1, "model-loader")


class Variant:
    def __init__(self, listed: Listed[GatewaySettings]) -> None:
        self.listed = listed
        self.owner = Owner(listed.names[0], listed.id)
        self.pipeline: Pipeline | None = None
        self.requests = InFlight()
        self.has_loaded = asyncio.Event()
        self.has_failed = False
        self._commit = ""  # of the decoder that has sent the files
        # Since when it has been waiting for others. None while it is reading its files.
        self.waiting_since: float | None = time.monotonic()

    @property
    def has_decoder(self) -> bool:
        return bool(self.pipeline and self.pipeline.has_decoder)

    @property
    def is_ready(self) -> bool:
        """Whether it can serve every kind of request now."""
        return bool(self.pipeline and self.pipeline.is_ready)

    @property
    def is_outdated(self) -> bool:
        """Whether the decoders have moved to another commit, whose files may differ from ours."""
        return bool(self._commit and self.pipeline and self.pipeline.has_left_commit(self._commit))

    def loaded(self) -> Pipeline:
        if self.pipeline:
            return self.pipeline
        if self.has_failed:
            raise Unavailable("The gateway cannot load this model; see its log.")
        raise Unavailable("No decoder is ready.")

    async def keep_running(self) -> None:
        """Runs it beside other models, which its failure must not end."""
        while True:
            try:
                self.waiting_since = None
                await self.run(await own_checkpoint(self.listed.settings))
            except StartupError as error:
                log.error("cannot serve %s: %s", self.listed.id, error)
            except Exception:
                log.exception("cannot serve %s", self.listed.id)
            self.has_failed = True
            await asyncio.sleep(RETRY_INTERVAL_S)

    async def run(self, own: Checkpoint | None) -> None:
        """Serves until it is cancelled. `own` is the checkpoint, unless the peers send it."""
        model, weights = await self._load(own)
        async with self._pools(model, weights) as self.pipeline:
            self.has_failed, self.waiting_since = False, time.monotonic()
            self.has_loaded.set()
            collect_and_freeze()
            try:
                await asyncio.Future()
            finally:
                self.pipeline = None

    async def _load(self, own: Checkpoint | None) -> tuple[ServedModel, DescribeResponse]:
        """The model, and the part of a decoder's description that shows it to hold the weights."""
        settings = self.listed.settings
        weights = DescribeResponse(model=settings.model, revision=settings.revision or "")
        self.waiting_since = time.monotonic()
        source = ("decoder", settings.decoder_peers, self.owner)
        async with open_checkpoint(settings, own, *source) as checkpoint:
            self.waiting_since, self._commit = None, checkpoint.peers_commit
            load = partial(ServedModel.load, settings, checkpoint)
            model = await asyncio.get_running_loop().run_in_executor(_loader, load)
        if own:
            weights = await asyncio.to_thread(expected_weights, own)
        return model, weights

    @asynccontextmanager
    async def _pools(
        self, model: ServedModel, weights: DescribeResponse
    ) -> AsyncIterator[Pipeline]:
        settings = self.listed.settings
        tls = PeerTls.of(settings)

        def engines(role: str, peers: list[str]) -> Pool:
            expected = DescribeResponse(
                role=role, config_id=model.config_id, tokenizer_id=model.tokenizer_id
            )
            expected.MergeFrom(weights)
            return Pool(peers, expected, ("fingerprint", "weights_id", "pooling"), tls, self.owner)

        takes_media = model.family.takes_media
        if takes_media and not settings.preprocessor_peers:
            raise StartupError(f"{settings.model} takes media, so it needs preprocessor peers")
        expected = DescribeResponse(role="preprocessor", config_id=model.config_id)
        preprocessors = Pool(settings.preprocessor_peers, expected, tls=tls, owner=self.owner)
        decoders = engines("decoder", settings.decoder_peers)
        prefillers = (
            engines("prefiller", settings.prefiller_peers) if settings.prefiller_peers else None
        )
        async with (
            preprocessors.running() if takes_media else nullcontext(),
            decoders.running(),
            prefillers.running() if prefillers else nullcontext(),
        ):
            yield Pipeline(model, preprocessors, decoders, prefillers)
