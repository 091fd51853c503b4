"""Sends one streamed request and times it."""

import asyncio
import json
import re
import time
from dataclasses import dataclass, field
from io import BytesIO
from typing import Any

import aiohttp

TOKEN_FIELDS = ("content", "reasoning", "reasoning_content", "tool_calls")
REFUSALS = (429, 503)
SERVER_TIMING = re.compile(r"([\w-]+);(?:dur|desc)=(\d+(?:\.\d+)?)")


@dataclass
class Sample:
    planned: float  # the planned start, by perf_counter; other times are seconds after it
    sent: float = 0
    token_times: list[float] = field(default_factory=list)  # when each event with text arrived
    end: float = 0
    prompt_tokens: int = 0
    output_tokens: int = 0
    answer: str = ""
    has_media: bool = False
    server_timing: dict[str, float] = field(default_factory=dict)
    refusals: int = 0  # 429 and 503 replies that were retried
    failure: str | None = None  # the kind of failure, by which results count them
    complaint: str = ""  # the error message from the server or the network
    cached_tokens: int = 0
    model: str = ""
    response_id: str = ""  # if it was stored


async def send(
    session: aiohttp.ClientSession, url: str, body: bytes, planned: float, retries: int = 0
) -> Sample:
    sample = Sample(planned, sent=time.perf_counter() - planned)
    try:
        while (pause := await _attempt(session, url, body, sample)) and sample.refusals < retries:
            sample.refusals += 1
            await asyncio.sleep(pause)
    except TimeoutError:
        sample.failure = "timeout"
    except aiohttp.ClientError as error:
        sample.failure, sample.complaint = "connection", str(error)
    except (ValueError, AttributeError, KeyError, TypeError) as error:
        sample.failure, sample.complaint = "malformed stream", repr(error)
    sample.end = time.perf_counter() - planned
    return sample


async def _attempt(session: aiohttp.ClientSession, url: str, body: bytes, sample: Sample) -> float:
    """Returns the seconds after which a refused request may be sent again, or 0."""
    async with session.post(url, data=BytesIO(body)) as response:
        if response.status == 200:
            sample.server_timing = _timings(response.headers.get("server-timing", ""))
            await _read_events(response, sample)
            return 0
        sample.failure = f"HTTP {response.status}"
        sample.complaint = (await response.content.read(500)).decode(errors="replace")
        if response.status not in REFUSALS:
            return 0
        wait = response.headers.get("retry-after", "")
        return max(1, int(wait)) if wait.isdecimal() else 1


async def _read_events(response: aiohttp.ClientResponse, sample: Sample) -> None:
    sample.failure, sample.complaint = "unfinished stream", ""
    async for line in response.content:
        now = time.perf_counter() - sample.planned
        if line.startswith(b": server-timing:"):  # a comment, if a keep-alive has sent the headers
            sample.server_timing = _timings(line.decode())
        data = line.removeprefix(b"data:").strip()
        if not line.startswith(b"data:") or data == b"[DONE]":
            continue
        event = json.loads(data)
        if event.get("error"):
            sample.failure, sample.complaint = "error event", str(event["error"])[:500]
            return
        if event.get("type", "").startswith("response."):
            _note_response_event(event, sample, now)
        else:
            _note_chunk(event, sample, now)
    sample.output_tokens = sample.output_tokens or len(sample.token_times)


def _note_chunk(chunk: dict[str, Any], sample: Sample, now: float) -> None:
    for choice in chunk.get("choices") or ():
        delta = choice.get("delta") or {}
        sample.answer += delta.get("content") or ""
        if any(map(delta.get, TOKEN_FIELDS)):
            sample.token_times.append(now)
        if choice.get("finish_reason"):
            sample.failure = None
            sample.token_times = sample.token_times or [now]  # no token had any text
    if usage := chunk.get("usage"):
        sample.prompt_tokens = usage["prompt_tokens"]
        sample.output_tokens = usage["completion_tokens"]
        details = usage.get("prompt_tokens_details") or {}
        sample.cached_tokens = details.get("cached_tokens") or 0


def _note_response_event(event: dict[str, Any], sample: Sample, now: float) -> None:
    if event.get("delta"):
        sample.token_times.append(now)
    if event["type"] in ("response.completed", "response.incomplete"):
        response, usage = event["response"], event["response"]["usage"]
        sample.token_times = sample.token_times or [now]
        sample.prompt_tokens, sample.output_tokens = usage["input_tokens"], usage["output_tokens"]
        sample.cached_tokens = (usage.get("input_tokens_details") or {}).get("cached_tokens") or 0
        if response.get("store") is False:
            sample.failure, sample.complaint = "not stored", "The server's storage is off or full."
        else:
            sample.failure, sample.response_id = None, response["id"]


def _timings(text: str) -> dict[str, float]:
    return {name: float(value) for name, value in SERVER_TIMING.findall(text)}
