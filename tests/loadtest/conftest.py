"""A server whose delays are known, since no real one's are."""

import asyncio
import json
import selectors
import tempfile
import threading
import time

import aiohttp
import pytest
from aiohttp import web

from chiasm.runtime.host.machine import free_port
from chiasm_loadtest.mix import Mix
from chiasm_loadtest.run import Server
from tests.support.processes import flags, run_chiasm


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    """An event loop whose clock stands still while there is work, and then jumps to the next timer.
    Work for a thread runs in place, and takes `thread_work_s` on that clock."""

    def __init__(self):
        self.now = self.thread_work_s = 0
        loop = self

        class Selector(selectors.DefaultSelector):
            def select(self, timeout=None):
                if events := super().select(None if timeout is None else 0):
                    return events
                loop.now += timeout or 0
                return []

        super().__init__(Selector())

    def time(self):
        return self.now

    def run_in_executor(self, executor, function, *arguments):
        return self.create_task(asyncio.sleep(self.thread_work_s, function(*arguments)))


class PacedServer:
    """`seen` holds each request's arrival time and body."""

    def __init__(self, folder):
        self.port, self.folder = free_port(), folder
        self.first_token_s = self.gap_s = 0
        self.slots = asyncio.Semaphore(1000)
        self.faults, self.seen = [], []

    def loadtest(self, *more, **options):
        """The finished command, with its result file as `.figures`."""
        file = self.folder / "result.json"
        file.unlink(missing_ok=True)
        options = {"url": f"http://127.0.0.1:{self.port}/v1", "scenario": "text"} | options
        run = run_chiasm("loadtest", *flags(output=file, **options), *more)
        run.figures = json.loads(file.read_text()) if file.exists() else None
        return run

    def app(self):
        app = web.Application(client_max_size=2**26)
        app.add_routes(
            [web.get("/v1/models", self.models), web.post("/v1/chat/completions", self.chat)]
        )
        return app

    async def models(self, request):
        return web.json_response({"data": [{"id": "<b>paced</b>"}]})

    async def chat(self, request):
        arrived, body = time.perf_counter(), await request.json()
        self.seen.append((arrived, body))
        fault = self.faults.pop(0) if self.faults else None
        if isinstance(fault, int):
            return web.Response(status=fault, text="not now")
        response = web.StreamResponse()
        await response.prepare(request)

        async def send(**event):
            await response.write(f"data: {json.dumps(event)}\n\n".encode())

        await send(choices=[{"delta": {"role": "assistant", "content": ""}}])
        async with self.slots:
            for index in range(body["max_tokens"]):
                await asyncio.sleep(self.gap_s if index else self.first_token_s)
                await send(choices=[{"delta": {"content": f" {index}"}}])
        if fault == "error":
            await send(error={"message": "the engine died"})
        elif fault != "cut":
            await send(choices=[{"delta": {}, "finish_reason": "length"}])
            await send(
                choices=[], usage={"prompt_tokens": 7, "completion_tokens": body["max_tokens"]}
            )
        return response


@pytest.fixture
def paced(tmp_path):
    server, loop = PacedServer(tmp_path), asyncio.new_event_loop()
    runner = web.AppRunner(server.app())
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", server.port).start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield server
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.run_until_complete(runner.cleanup())
    loop.close()


@pytest.fixture
def simulated(tmp_path, monkeypatch):
    """A PacedServer and its `client` in virtual time, so that every duration is exact.

    `run` runs a coroutine. They talk over a Unix socket, whose bytes arrive as they are sent.
    """
    server, loop = PacedServer(tmp_path), VirtualTimeLoop()
    monkeypatch.setattr(time, "perf_counter", loop.time)
    runner = web.AppRunner(server.app())

    async def connect(path):
        await runner.setup()
        await web.UnixSite(runner, path, backlog=1024).start()
        return aiohttp.ClientSession(connector=aiohttp.UnixConnector(path, limit=0))

    with tempfile.TemporaryDirectory() as folder:  # tmp_path is too long for a socket
        session = loop.run_until_complete(connect(f"{folder}/socket"))
        server.client = Server(session, "http://paced/v1", Mix({"paced": 1}))
        server.loop, server.run = loop, loop.run_until_complete
        yield server
        loop.run_until_complete(session.close())
        loop.run_until_complete(runner.cleanup())
    loop.close()
