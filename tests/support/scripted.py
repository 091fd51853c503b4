"""A decoder that says what a test tells it to, behind the real contract and the real services.

Random weights never write a marker, a split character or an infinite log-probability.
"""

import asyncio
import threading
from contextlib import ExitStack, asynccontextmanager, contextmanager

from tokenizers import Tokenizer

from chiasm.decoder.grammar.lark import translate
from chiasm.models import identity
from chiasm.models.checkpoint.files import Checkpoint
from chiasm.models.registry import load_family
from chiasm.models.vocabulary import load_vocabulary
from chiasm.runtime.concurrency import gather
from chiasm.runtime.host.machine import free_port
from chiasm.runtime.settings import Settings
from chiasm.runtime.telemetry.logs import request_id
from chiasm.runtime.telemetry.traces import outgoing_headers
from chiasm.runtime.tenancy import current_tenant
from chiasm.wire.rpc.server import RpcServer, Service
from chiasm.wire.v1 import decoder_pb2 as pb
from chiasm.wire.v1.peer_pb2 import DescribeResponse
from tests.support import processes


class ScriptedDecoder:
    """`starts` holds each call's first message, and `num_active` counts the calls under way."""

    def __init__(self, model, /, max_model_len=8192, tls_dir=None, **description):
        self._tls_dir, self.pause_s = tls_dir, 0
        self.model = str(model)
        checkpoint = Checkpoint(self.model)
        family = load_family(checkpoint)
        vocabulary = load_vocabulary(checkpoint, family)
        self.tokenizer = Tokenizer.from_str(vocabulary.tokenizer_json)
        self.tokenizer.pre_tokenizer = _without_prefix(self.tokenizer.pre_tokenizer)
        self.end_token = vocabulary.end_token_ids[0]
        self.host, self.port = "127.0.0.1", free_port()
        self.address = f"{self.host}:{self.port}"
        self.starts, self.headers, self.num_active = [], {}, 0
        self._description = DescribeResponse(
            config_id=identity.config_id(family),
            tokenizer_id=identity.tokenizer_id(checkpoint, family),
            fingerprint=identity.embedding_fingerprint(checkpoint, family, "float32"),
            weights_id=identity.weights_id(checkpoint),
            dtype="float32",
            max_model_len=max_model_len,
        )
        self._description.MergeFrom(identity.origin(checkpoint, family))
        self._description.MergeFrom(DescribeResponse(**description))
        self._model_files = checkpoint.shared_files()
        self.says("ok")

    def says(self, *texts, group=1, then=None, logprob=-0.5, delay_s=0):
        """Choices take the texts in turn. `then` is an error to raise, or a coroutine function to
        wait for, in place of the end token."""
        self._scripts = [self.tokenizer.encode(text).ids for text in texts]
        self._reply_to = None
        self._group, self._then, self._logprob = group, then, logprob
        self._delay_s = delay_s
        self.starts.clear()
        self._num_choices = 0

    def replies(self, reply_to):
        """`reply_to` takes each call's prompt, and returns the answer or raises."""
        self.says("")
        self._reply_to = reply_to

    @property
    def prompt(self):
        """The latest call's, as text."""
        return self.tokenizer.decode(self.starts[-1].token_ids, skip_special_tokens=False)

    async def _handle(self, stream):
        start = (await stream.read("start")).start
        self.starts.append(start)
        if self._reply_to:
            self._scripts = [self.tokenizer.encode(self._reply_to(self.prompt)).ids]
        self.tenant = current_tenant.get()
        self.headers = {"x-request-id": request_id.get()} | outgoing_headers()
        first, self._num_choices = self._num_choices, self._num_choices + start.num_choices
        scripts = [self._scripts[n % len(self._scripts)] for n in range(first, self._num_choices)]
        tag = start.sampling.structural_tag
        if tag and (keywords := translate(tag).unenforced):
            await stream.write(pb.GenerateResponse(unenforced=pb.Unenforced(keywords=keywords)))
        self.num_active += 1
        try:
            if self._delay_s:
                await asyncio.sleep(self._delay_s)
            # As an engine does, it waits for the units that are still being encoded.
            if new := {span.unit_key for span in start.spans if span.encoding}:
                await stream.write(pb.GenerateResponse(wanted=pb.Wanted(unit_keys=new)))
                for _ in new:
                    await stream.read("ready")
            choices = [progress.choice for progress in start.resumed] or range(len(scripts))
            await gather(self._say(stream, start, n, scripts[n]) for n in choices)
        finally:
            self.num_active -= 1

    async def _say(self, stream, start, choice, tokens):
        then = self._then
        tokens = tokens + [self.end_token] * (then is None)
        limit = start.sampling.max_tokens or len(tokens)
        reason = pb.FINISH_REASON_LENGTH if limit < len(tokens) else pb.FINISH_REASON_STOP
        tokens = tokens[:limit]
        for first in range(0, len(tokens), self._group):
            message = pb.Tokens(token_ids=tokens[first : first + self._group], choice=choice)
            if start.sampling.HasField("top_logprobs"):
                count = start.sampling.top_logprobs
                scores = {"top_token_ids": range(65, 65 + count), "top_logprobs": [-1] * count}
                for _ in message.token_ids:
                    message.logprobs.add(logprob=self._logprob, **scores)
            if first + self._group >= len(tokens) and then is None:
                message.finish_reason = reason
            await stream.write(pb.GenerateResponse(tokens=message))
            if self.pause_s:
                await asyncio.sleep(self.pause_s)
        if isinstance(then, Exception):
            raise then
        if then:
            await then()

    async def _serve(self, stop):
        @asynccontextmanager
        async def load():
            yield Service(self._description, self._handle, model_files=self._model_files)

        contract = pb.DESCRIPTOR.services_by_name["DecoderService"]
        settings = Settings(host=self.host, shutdown_timeout=0, peer_tls_dir=self._tls_dir)
        await RpcServer("decoder", contract, settings, self.port).run(load(), stop)

    @staticmethod
    @contextmanager
    def together(decoders):
        """Runs them on one thread."""
        loop, stop = asyncio.new_event_loop(), asyncio.Event()
        serving = gather(decoder._serve(stop) for decoder in decoders)
        (thread := threading.Thread(target=loop.run_until_complete, args=[serving])).start()
        try:
            yield
        finally:
            loop.call_soon_threadsafe(stop.set)
            thread.join()

    def __enter__(self):
        self._running = self.together([self])
        self._running.__enter__()
        return self

    def __exit__(self, *failure):
        self._running.__exit__(None, None, None)


def _without_prefix(pre_tokenizer):
    """An answer does not start with the space that SentencePiece puts before a text."""
    if hasattr(pre_tokenizer, "prepend_scheme"):
        pre_tokenizer.prepend_scheme = "never"
    return pre_tokenizer


@contextmanager
def scripted_stack(
    model, *, log_level="debug", gateway=None, preprocessor=None, encoder=None, **decoder
):
    """Yields the gateway, with `.decoder`, `.preprocessor`, `.encoder` and `.redis`."""
    with ExitStack() as running:
        start = running.enter_context
        redis, decoder = start(processes.RedisServer()), start(ScriptedDecoder(model, **decoder))
        tls = {"peer_tls_dir": decoder._tls_dir} if decoder._tls_dir else {}
        shared = {"redis_url": redis.url, "log_level": log_level} | tls
        encoding = start(processes.Service("encoder", model, **shared, **encoder or {}))
        options = shared | {"encoder_peers": encoding.address} | (preprocessor or {})
        preparing = start(processes.Service("preprocessor", model, **options))
        peers = {"preprocessor_peers": preparing.address, "decoder_peers": decoder.address}
        front = start(
            processes.Gateway(model, log_level=log_level, **peers, **tls, **gateway or {})
        )
        front.redis, front.decoder = redis, decoder
        front.encoder, front.preprocessor = encoding.wait_ready(), preparing.wait_ready()
        processes.wait_until(lambda: preparing.metric("chiasm_peers", state="ready"))
        yield front.wait_ready()


def another_gateway(stack, **options):
    """In front of the services of a `scripted_stack`."""
    peers = {"preprocessor_peers": stack.preprocessor.address}
    peers["decoder_peers"] = stack.decoder.address
    front = processes.Gateway(stack.model, **peers | options)
    front.decoder = stack.decoder
    return front.wait_ready()
