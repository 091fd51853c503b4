"""A server whose delays are known, since no real one's are."""

import asyncio
import json
import threading
import time

import pytest
from aiohttp import web

from chiasm.machine import free_port
from tests.support.processes import flags, run_chiasm


class PacedServer:
    """`seen` holds each request's arrival time and body. `own_times` holds, by its own clock, the
    seconds from each arrival to the first token and to the last."""

    def __init__(self, folder):
        self.port, self.folder = free_port(), folder
        self.first_token_s = self.gap_s = 0
        self.slots = asyncio.Semaphore(1000)
        self.faults, self.seen, self.own_times = [], [], []

    def loadtest(self, *more, **options):
        """The finished command, with its result file as `.figures`."""
        file = self.folder / "result.json"
        file.unlink(missing_ok=True)
        options = {"url": f"http://127.0.0.1:{self.port}/v1", "scenario": "text"} | options
        run = run_chiasm("loadtest", *flags(output=file, **options), *more)
        run.figures = json.loads(file.read_text()) if file.exists() else None
        return run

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
            times = []
            for index in range(body["max_tokens"]):
                await asyncio.sleep(self.gap_s if index else self.first_token_s)
                times.append(time.perf_counter() - arrived)
                await send(choices=[{"delta": {"content": f" {index}"}}])
        self.own_times.append((times[0], times[-1]))
        if fault == "error":
            await send(error={"message": "the engine died"})
        elif fault != "cut":
            await send(choices=[{"delta": {}, "finish_reason": "length"}])
            await send(choices=[], usage={"prompt_tokens": 7, "completion_tokens": len(times)})
        return response


@pytest.fixture
def paced(tmp_path):
    server, loop = PacedServer(tmp_path), asyncio.new_event_loop()
    app = web.Application(client_max_size=2**26)
    app.add_routes(
        [web.get("/v1/models", server.models), web.post("/v1/chat/completions", server.chat)]
    )
    runner = web.AppRunner(app)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", server.port).start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield server
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.run_until_complete(runner.cleanup())
    loop.close()
