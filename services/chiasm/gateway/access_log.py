"""One log line for each request, and usage by tenant. Neither holds a key, a prompt or media."""

import logging
import time
from collections.abc import Mapping
from typing import Any

from chiasm.gateway import metrics
from chiasm.gateway.context import RequestContext

log = logging.getLogger(__name__)


def note_request(
    scope: Mapping[str, Any], route: str, status: int, outcome: str, ctx: RequestContext
) -> None:
    """Logs and counts a request. One that ended early counts the tokens generated until then."""
    seconds, tenant = time.perf_counter() - ctx.arrived, ctx.tenant.share.name
    model = ctx.owner.model
    tokens = {
        "prompt": sum(len(result.prompt_token_ids) for result in ctx.results),
        "cached": sum(result.num_cached_tokens for result in ctx.results),
        "completion": sum(result.num_completion_tokens for result in ctx.results),
    }
    tokens = {kind: count + ctx.pooled_tokens[kind] for kind, count in tokens.items()}
    metrics.REQUESTS.labels(route, status, outcome, *ctx.owner).inc()
    metrics.REQUEST_SECONDS.labels(route, *ctx.owner).observe(seconds)
    metrics.TENANT_REQUESTS.labels(tenant, status, model).inc()
    metrics.TENANT_UNITS.labels(tenant, model).inc(ctx.num_encoded_units)
    for kind, count in tokens.items():
        metrics.TENANT_TOKENS.labels(tenant, kind, model).inc(count)
    fields = {"tenant": tenant, "client": _address(scope), "route": route, "status": status}
    fields |= {"outcome": outcome, "seconds": round(seconds, 3), **ctx.owner._asdict()}
    fields |= {f"{kind}_tokens": count for kind, count in tokens.items()}
    fields |= {f"{stage}_seconds": round(s, 3) for stage, s in ctx.stage_seconds.items()}
    log.info("%s %s in %.3f s", route, outcome, seconds, extra={"fields": fields})


def note_refused_key(scope: Mapping[str, Any], cause: str) -> None:
    """Logs and counts a refused key. The path is left out, since it can hold any text."""
    metrics.AUTH_FAILURES.labels(cause).inc()
    fields: dict[str, Any] = {"client": _address(scope), "status": 401, "outcome": cause}
    log.warning("refused a request's key", extra={"fields": fields})


def _address(scope: Mapping[str, Any]) -> str:
    """The client's address, from X-Forwarded-For if FORWARDED_ALLOW_IPS lists the proxy."""
    return str((scope.get("client") or [""])[0])[:64]
