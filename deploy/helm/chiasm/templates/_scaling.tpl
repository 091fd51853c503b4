{{/*
What a pool scales on, as YAML: for each signal, a query of the whole pool and its target for one
replica. Takes the root context and a role. A backlog alone would not do, since a pool that keeps up
has none, however busy it is. The defaults serve `helm upgrade --reuse-values`.
*/}}
{{- define "chiasm.scalingSignals" -}}
{{- $root := first . }}
{{- $role := last . }}
{{- $pool := get $root.Values $role }}
{{- $scaling := $pool.autoscaling }}
{{- $series := include "chiasm.series" $root }}
{{- $own := printf `%s,service="%s"` $series $role }}

{{- if has $role (list "gateway" "preprocessor") }}
requests:
  query: sum(avg_over_time(chiasm_budget_used{ {{- $series }},budget="{{ ternary "max-requests" "max-media-requests" (eq $role "gateway") }}"}[1m]))
  target: {{ int $scaling.target }}
{{- end }}

{{- if eq $role "encoder" }}
backlog:
  query: sum(avg_over_time(chiasm_encoder_backlog_patches{ {{- $series }}}[1m]))
  target: {{ int $scaling.target }}
{{- end }}
{{- if or (eq $role "encoder") (and $pool.withEncoder (not $root.Values.model.textOnly)) }}
encoding:
  query: sum(rate(chiasm_encoder_busy_seconds_total{ {{- $series }}}[2m]))
  target: {{ $scaling.busy | default 0.5 }}
{{- end }}

{{- if has $role (list "decoder" "prefill") }}
{{- /* Each data-parallel engine of a replica has series of its own. */}}
{{- $engines := int ($pool.dataParallel | default 1) }}
backlog:
  query: sum(avg_over_time(vllm:num_requests_waiting_by_reason{ {{- $own }},reason="capacity"}[1m]))
  target: {{ int $scaling.target }}
prefill:
  query: sum(rate(vllm:request_prefill_time_seconds_sum{ {{- $own }}}[2m])) / {{ $engines }}
  target: {{ $scaling.busy | default 0.5 }}
kv-cache:
  query: sum(avg_over_time(vllm:kv_cache_usage_perc{ {{- $own }}}[1m])) / {{ $engines }}
  target: {{ $scaling.kvCache | default 0.7 }}
{{- if eq $role "decoder" }}
sequences:
  query: sum(avg_over_time(vllm:num_requests_running{ {{- $own }}}[1m])) / {{ $engines }}
  target: {{ int ($scaling.sequences | default 64) }}
{{- end }}
{{- end }}
{{- end }}
