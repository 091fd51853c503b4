from prometheus_client import Counter, Gauge

DECODED = Counter("chiasm_decoded_media", "Files whose pixels were decoded.", ["kind"])
LOOKUPS = Counter(
    "chiasm_cache_lookups", "Files and units looked for in the cache.", ["level", "result"]
)
WORKER_DEATHS = Counter("chiasm_decode_worker_deaths", "Decode workers that died or were ended.")
STALLED = Gauge("chiasm_preprocessor_stalled_units", "Units that every encoder has refused so far.")

for _kind in ("image", "video", "document", "audio"):
    DECODED.labels(_kind)
for _level in ("source", "unit"):
    for _result in ("hit", "miss"):
        LOOKUPS.labels(_level, _result)
