# SERIES stands for the label matchers that pick this release.
- alert: ChiasmPoolDown
  expr: max by (role) (chiasm_peers{SERIES,state="ready"}) == 0
  for: 5m
  severity: critical
  summary: No {{ $labels.role }} is ready.
- alert: ChiasmPeersMismatched
  expr: max by (role) (chiasm_peers{SERIES,state="mismatched"}) > 0
  for: 30m
  severity: warning
  summary: A {{ $labels.role }} holds another model, revision or dtype, or is too old, and gets no work.
- alert: ChiasmRequestsFailing
  expr: >-
    sum(rate(chiasm_requests_total{SERIES,status=~"5.."}[5m]))
    / sum(rate(chiasm_requests_total{SERIES}[5m])) > 0.01
  for: 5m
  severity: critical
  summary: Over 1% of requests fail through no fault of the client.
- alert: ChiasmOverloaded
  expr: >-
    sum(rate(chiasm_requests_total{SERIES,status=~"429"}[5m]))
    / sum(rate(chiasm_requests_total{SERIES}[5m])) > 0.05
  for: 10m
  severity: warning
  summary: Over 5% of requests are refused. chiasm_budget_refusals_total names the limit.
- alert: ChiasmCacheDown
  expr: min by (service) (chiasm_cache_up{SERIES,service!="decoder-worker"}) == 0
  for: 10m
  severity: warning
  summary: A {{ $labels.service }} cannot use Redis, so every image is encoded anew.
- alert: ChiasmCacheTooSmall
  expr: sum(rate(chiasm_decoder_units_total{SERIES,origin="repaired"}[15m])) > 0.1
  for: 15m
  severity: warning
  summary: Embeddings that decoders want have left Redis, and are encoded again. Give Redis more memory.
