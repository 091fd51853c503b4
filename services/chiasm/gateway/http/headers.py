"""The response headers that report a request's timings, and what in it was ignored."""

from collections.abc import Sequence
from urllib.parse import quote

from chiasm.gateway.context import RequestContext

IGNORED, UNENFORCED = "x-chiasm-ignored", "x-chiasm-unenforced"
INLINE = "x-chiasm-inline"  # a request header: send embeddings through the gateway
MAX_LIST_CHARS = 2048  # proxies take about 4 KiB of headers in all


def reported_headers(ctx: RequestContext) -> dict[str, str]:
    timings = [f"{stage};dur={s * 1000:.1f}" for stage, s in ctx.stage_seconds.items()]
    timings += [f"{stage}-work;dur={s * 1000:.1f}" for stage, s in ctx.work_seconds.items()]
    if ctx.num_cached_units or ctx.num_encoded_units:
        timings.append(f"cached-units;desc={ctx.num_cached_units}")
        timings.append(f"encoded-units;desc={ctx.num_encoded_units}")
    if ctx.num_inline_units:
        timings.append(f"inline-units;desc={ctx.num_inline_units}")
    headers = {
        "server-timing": ", ".join(timings),
        "x-chiasm-dropped-turns": str(ctx.num_dropped_turns or ""),
        IGNORED: _listed(ctx.ignored),
        UNENFORCED: _listed(ctx.unenforced),
    }
    return {name: value for name, value in headers.items() if value}


def _listed(names: Sequence[str]) -> str:
    """Joins names for a header. They are percent-encoded, since a schema's keys can be any text."""
    text = ", ".join(quote(name, safe="[]#/$") for name in names)
    if len(text) <= MAX_LIST_CHARS:
        return text
    return f"{text[:MAX_LIST_CHARS].rpartition(',')[0]}, ..."
