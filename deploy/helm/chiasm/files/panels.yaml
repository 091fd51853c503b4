# The dashboard, three panels to a row. SERIES stands for the label matchers that pick this release,
# and OF_MODEL for the one that picks the chosen models.
- title: Requests
  expr: sum by (outcome, model, variant) (rate(chiasm_requests_total{SERIES,OF_MODEL}[5m]))
  legend: "{{model}} {{variant}} {{outcome}}"
  unit: reqps
- title: Time to first token, p95
  expr: histogram_quantile(0.95, sum by (le, input, model, variant) (rate(chiasm_time_to_first_token_seconds_bucket{SERIES,OF_MODEL}[5m])))
  legend: "{{model}} {{variant}} {{input}}"
  unit: s
- title: Time between tokens, p99
  expr: histogram_quantile(0.99, sum by (le, model, variant) (rate(chiasm_inter_token_seconds_bucket{SERIES,OF_MODEL}[5m])))
  legend: "{{model}} {{variant}}"
  unit: s
- title: Time in each stage, p95
  expr: histogram_quantile(0.95, sum by (le, stage) (rate(chiasm_stage_seconds_bucket{SERIES,OF_MODEL}[5m])))
  legend: "{{stage}}"
  unit: s
- title: Tokens a second
  expr: sum by (kind, model) (rate(chiasm_tokens_total{SERIES,OF_MODEL}[5m]))
  legend: "{{model}} {{kind}}"
  unit: short
- title: Cache hit rate
  expr: sum by (level) (rate(chiasm_cache_lookups_total{SERIES,OF_MODEL,result="hit"}[5m])) / sum by (level) (rate(chiasm_cache_lookups_total{SERIES,OF_MODEL}[5m]))
  legend: "{{level}}"
  unit: percentunit
- title: Encoder backlog, in patches
  expr: sum by (pod) (chiasm_encoder_backlog_patches{SERIES,OF_MODEL})
  legend: "{{pod}}"
  unit: short
- title: Encoder batch fill
  expr: sum(rate(chiasm_encoder_batch_fill_ratio_sum{SERIES,OF_MODEL}[5m])) / sum(rate(chiasm_encoder_batch_fill_ratio_count{SERIES,OF_MODEL}[5m]))
  unit: percentunit
- title: Units that reach decoders
  expr: sum by (origin) (rate(chiasm_decoder_units_total{SERIES,OF_MODEL}[5m]))
  legend: "{{origin}}"
  unit: ops
- title: Sequences waiting in the engines
  expr: sum by (pod) (vllm:num_requests_waiting{SERIES,OF_MODEL})
  legend: "{{pod}}"
  unit: short
- title: KV cache in use
  expr: max by (pod) (vllm:kv_cache_usage_perc{SERIES,OF_MODEL})
  legend: "{{pod}}"
  unit: percentunit
- title: Fullest pod of each budget
  expr: max by (budget) (chiasm_budget_used{SERIES} / chiasm_budget_capacity{SERIES})
  legend: "{{budget}}"
  unit: percentunit
- title: Redis traffic
  expr: sum by (direction) (rate(chiasm_cache_bytes_total{SERIES,OF_MODEL}[5m]))
  legend: "{{direction}}"
  unit: Bps
- title: Ready peers
  expr: min by (role, model, variant) (chiasm_peers{SERIES,OF_MODEL,state="ready"})
  legend: "{{model}} {{variant}} {{role}}"
  unit: short
- title: Memory of the largest main process
  expr: max by (service) (chiasm_process_resident_memory_bytes{SERIES})
  legend: "{{service}}"
  unit: bytes
