{{- $series := include "chiasm.series" . }}
{{- $backlogs := dict
  "gateway" (printf `chiasm_budget_used{%s,budget="max-requests"}` $series)
  "preprocessor" (printf `chiasm_budget_used{%s,budget="max-media-requests"}` $series)
  "encoder" (printf `chiasm_encoder_backlog_patches{%s}` $series)
  "decoder" (printf `vllm:num_requests_waiting_by_reason{%s,service="decoder",reason="capacity"}` $series)
  "prefill" (printf `vllm:num_requests_waiting_by_reason{%s,service="prefill",reason="capacity"}` $series)
}}
{{- range $role := include "chiasm.roles" . | splitList " " }}
{{- $pool := get $.Values $role }}
{{- if $pool.autoscaling.enabled }}
{{- if not $.Values.monitoring.podMonitor }}
{{- fail "Autoscaling needs monitoring.podMonitor, which labels the series that it reads." }}
{{- end }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "chiasm.metadata" (list $ $role) | nindent 2 }}
spec:
  scaleTargetRef:
    {{- if gt (int $pool.nodes) 1 }}
    apiVersion: leaderworkerset.x-k8s.io/v1
    kind: LeaderWorkerSet
    name: {{ include "chiasm.name" $ }}-{{ include "chiasm.groupSuffix" (list $ $role) }}
    {{- else }}
    name: {{ include "chiasm.name" $ }}-{{ $role }}
    {{- end }}
  minReplicaCount: {{ $pool.replicas }}
  maxReplicaCount: {{ max $pool.replicas $pool.autoscaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: { stabilizationWindowSeconds: 600 } # a pod takes minutes to get back
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ required "Autoscaling needs monitoring.prometheusUrl." $.Values.monitoring.prometheusUrl }}
        query: {{ printf "sum(avg_over_time(%s[1m]))" (get $backlogs $role) | quote }}
        threshold: "{{ int $pool.autoscaling.target }}"
        ignoreNullValues: "false" # no data is an error, not a reason to scale down
{{- end }}
{{- end }}
