"""The gateway's Prometheus metrics."""

from prometheus_client import Counter, Histogram

from chiasm.runtime.telemetry.metrics import SECONDS_BUCKETS
from chiasm.wire.rpc.pool import Owner

OWNER = Owner._fields

REQUESTS = Counter(
    "chiasm_requests",
    "Finished requests. The outcome is ok, cancelled or an error code.",
    ["route", "status", "outcome", *OWNER],
)
TOKENS = Counter("chiasm_tokens", "Prompt, cached and completion tokens.", ["kind", *OWNER])
REQUEST_SECONDS = Histogram(
    "chiasm_request_seconds",
    "From arrival to the last byte.",
    ["route", *OWNER],
    buckets=SECONDS_BUCKETS,
)
FIRST_TOKEN_SECONDS = Histogram(
    "chiasm_time_to_first_token_seconds",
    "From arrival to the first token, for requests with and without media.",
    ["input", *OWNER],
    buckets=SECONDS_BUCKETS,
)
INTER_TOKEN_SECONDS = Histogram(
    "chiasm_inter_token_seconds", "Between a decoder's outputs.", OWNER, buckets=SECONDS_BUCKETS
)
STAGE_SECONDS = Histogram(
    "chiasm_stage_seconds",
    "A request's time in fetch, preprocess, encode, remote-prefill and prefill.",
    ["stage", *OWNER],
    buckets=SECONDS_BUCKETS,
)
REMOTE_PREFILLS = Counter(
    "chiasm_remote_prefills", "Prompts that decoders left to prefillers.", ["outcome"]
)
for _outcome in ("done", "failed"):
    REMOTE_PREFILLS.labels(_outcome)
RESUMED = Counter("chiasm_resumed_answers", "Answers that went on from a lost decoder's tokens.")
TENANT_REQUESTS = Counter(
    "chiasm_tenant_requests", "Finished requests.", ["tenant", "status", "model"]
)
TENANT_TOKENS = Counter(
    "chiasm_tenant_tokens",
    "Tokens, also of requests that ended early.",
    ["tenant", "kind", "model"],
)
TENANT_UNITS = Counter(
    "chiasm_tenant_encoded_units", "Units that had to be encoded.", ["tenant", "model"]
)
AUTH_FAILURES = Counter("chiasm_auth_failures", "Requests without a valid key.", ["cause"])
for _cause in ("no_key", "wrong_key"):
    AUTH_FAILURES.labels(_cause)
