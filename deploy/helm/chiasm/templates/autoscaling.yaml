{{- include "chiasm.findPools" . }}
{{- range .pools }}
{{- $root := first . }}
{{- $role := last . }}
{{- $pool := get $root.Values $role }}
{{- if $pool.autoscaling.enabled }}
{{- $read := get (dict "encoder" (list "busy") "prefill" (list "busy" "kvCache") "decoder" (list "busy" "kvCache" "sequences")) $role | default list }}
{{- range list "busy" "kvCache" "sequences" }}
{{- if and (hasKey $pool.autoscaling .) (not (has . $read)) }}{{ fail (printf "%s.autoscaling has no %s." $role .) }}{{ end }}
{{- end }}
{{- if not $root.Values.monitoring.podMonitor }}
{{- fail "Autoscaling needs monitoring.podMonitor, which labels the series that it reads." }}
{{- end }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "chiasm.metadata" (list $root $role) | nindent 2 }}
spec:
  scaleTargetRef:
    {{- if gt (int $pool.nodes) 1 }}
    apiVersion: leaderworkerset.x-k8s.io/v1
    kind: LeaderWorkerSet
    name: {{ include "chiasm.objectName" (list $root (include "chiasm.groupSuffix" .)) }}
    {{- else }}
    name: {{ include "chiasm.objectName" . }}
    {{- end }}
  minReplicaCount: {{ $pool.replicas }}
  maxReplicaCount: {{ max $pool.replicas $pool.autoscaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: { stabilizationWindowSeconds: 600 } # a pod takes minutes to get back
  triggers:
    {{- range $name, $signal := include "chiasm.scalingSignals" (list $root $role) | fromYaml }}
    - type: prometheus
      name: {{ $name }}
      metadata:
        serverAddress: {{ required "Autoscaling needs monitoring.prometheusUrl." $root.Values.monitoring.prometheusUrl }}
        query: {{ quote $signal.query }}
        threshold: {{ toJson $signal.target | quote }}
        ignoreNullValues: "false" # no data is an error, not a reason to scale down
    {{- end }}
{{- end }}
{{- end }}
