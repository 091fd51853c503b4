from prometheus_client import Counter, Gauge, Histogram

from chiasm.runtime.telemetry.metrics import SECONDS_BUCKETS

ENCODED_UNITS = Counter("chiasm_encoded_units", "Units that went through the tower.")
ENCODED_PATCHES = Counter("chiasm_encoded_patches", "Patches that went through the tower.")
JOINED_UNITS = Counter("chiasm_joined_units", "Calls that shared an encoding already under way.")
INLINE_FALLBACKS = Counter(
    "chiasm_inline_fallbacks", "Embeddings sent inline because they could not be stored."
)
BATCH_SPLITS = Counter("chiasm_encoder_batch_splits", "Batches halved for lack of device memory.")
BUSY_SECONDS = Counter("chiasm_encoder_busy_seconds", "Time in which the tower had a batch.")
BACKLOG = Gauge("chiasm_encoder_backlog_patches", "Patches waiting for the tower, or in it.")
KERNEL = Gauge("chiasm_encoder_attention_kernel", "1 for the attention kernel in use.", ["kernel"])
BATCH_FILL = Histogram(
    "chiasm_encoder_batch_fill_ratio",
    "A batch's patches over --max-batch-patches.",
    buckets=(0.1, 0.25, 0.5, 0.75, 0.9, 1),
)
BATCH_SECONDS = Histogram(
    "chiasm_encoder_batch_seconds", "Time to encode a batch.", buckets=SECONDS_BUCKETS
)
QUEUE_SECONDS = Histogram(
    "chiasm_encoder_queue_seconds", "A unit's wait for its batch.", buckets=SECONDS_BUCKETS
)
