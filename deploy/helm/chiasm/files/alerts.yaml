# SERIES stands for the label matchers that pick this release.
- alert: ChiasmGatewaysDown
  expr: absent(up{SERIES,service="gateway"} == 1)
  for: 2m
  severity: critical
  summary: No gateway answers Prometheus. The alerts on pools and requests are silent meanwhile.
- alert: ChiasmPoolDown
  expr: max by (role, model, variant) (chiasm_peers{SERIES,state="ready",role!="prefiller"}) == 0
  for: 5m
  severity: critical
  summary: No {{ $labels.role }} of {{ $labels.model }} ({{ $labels.variant }}) is ready.
- alert: ChiasmPeersMismatched
  expr: max by (role, model, variant) (chiasm_peers{SERIES,state="mismatched"}) > 0
  for: 30m
  severity: warning
  summary: A {{ $labels.role }} of {{ $labels.model }} ({{ $labels.variant }}) holds another model, revision or dtype, or is of another release, and gets no work.
- alert: ChiasmRequestsFailing
  expr: >-
    sum by (model, variant) (rate(chiasm_requests_total{SERIES,status=~"5.."}[5m]))
    / sum by (model, variant) (rate(chiasm_requests_total{SERIES}[5m])) > 0.01
  for: 5m
  severity: critical
  summary: Over 1% of the requests to {{ $labels.model }} ({{ $labels.variant }}) fail through no fault of the client.
- alert: ChiasmOverloaded
  expr: >-
    sum by (model, variant) (rate(chiasm_requests_total{SERIES,status=~"429"}[5m]))
    / sum by (model, variant) (rate(chiasm_requests_total{SERIES}[5m])) > 0.05
  for: 10m
  severity: warning
  summary: Over 5% of the requests to {{ $labels.model }} ({{ $labels.variant }}) are refused. chiasm_budget_refusals_total names the limit.
- alert: ChiasmCacheDown
  expr: min by (service) (chiasm_cache_up{SERIES,service!~".*-worker"}) == 0
  for: 10m
  severity: warning
  summary: A {{ $labels.service }} cannot use Redis, so every image is encoded anew.
- alert: ChiasmStorageDown
  expr: max(chiasm_storage_up{SERIES}) == 0
  for: 5m
  severity: warning
  summary: No gateway reaches the database or the bucket, so files and batches get 503.
- alert: ChiasmCacheTooSmall
  expr: sum(rate(chiasm_decoder_units_total{SERIES,origin="repaired"}[15m])) > 0.1
  for: 15m
  severity: warning
  summary: Embeddings that decoders want have left Redis, and are encoded again. Give Redis more memory.
- alert: ChiasmSlowFirstToken
  expr: >-
    histogram_quantile(0.95, sum by (le, input, model, variant)
    (rate(chiasm_time_to_first_token_seconds_bucket{SERIES}[5m]))) > FIRST_TOKEN_SECONDS
  for: 10m
  severity: warning
  summary: Over 5% of {{ $labels.input }} requests to {{ $labels.model }} ({{ $labels.variant }}) wait too long for their first token.
- alert: ChiasmEncoderBacklog
  expr: >-
    histogram_quantile(0.5, sum by (le, model, variant)
    (rate(chiasm_encoder_queue_seconds_bucket{SERIES}[5m]))) > 5
  for: 10m
  severity: warning
  summary: Most images wait over 5 seconds for an encoder of {{ $labels.model }} ({{ $labels.variant }}).
- alert: ChiasmDecoderBacklog
  expr: min_over_time(vllm:num_requests_waiting{SERIES}[5m]) > 16
  for: 10m
  severity: warning
  summary: Sequences queue without a break at {{ $labels.pod }}.
- alert: ChiasmKvCacheFull
  expr: >-
    max by (pod, model) (vllm:kv_cache_usage_perc{SERIES}) > 0.95
    or sum by (pod, model) (rate(vllm:num_preemptions_total{SERIES}[5m])) > 0.1
  for: 10m
  severity: warning
  summary: The KV cache of {{ $labels.pod }} is full, so sequences wait or are computed twice.
- alert: ChiasmReloadFailed
  expr: max by (flag) (chiasm_reload_failed{SERIES}) == 1
  for: 5m
  severity: warning
  summary: The new files of --{{ $labels.flag }} are unusable. The old ones still hold.
