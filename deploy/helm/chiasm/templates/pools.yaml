{{- include "chiasm.findPools" . }}
{{- range .pools }}
{{- $root := first . }}
{{- $role := last . }}
{{- $pool := get $root.Values $role }}
{{- $severalNodes := gt (int $pool.nodes) 1 }}
{{- /* With data parallelism, each node of a decoder takes requests. */}}
{{- $allServe := gt (int $pool.dataParallel) 1 }}
---
{{- if $severalNodes }}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  {{- include "chiasm.metadata" (list $root (include "chiasm.groupSuffix" (list $root $role))) | nindent 2 }}
spec:
  {{- if not $pool.autoscaling.enabled }}
  replicas: {{ $pool.replicas }}
  {{- end }}
  startupPolicy: LeaderCreated # the leader is not ready until its workers have joined
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration:
      {{- include "chiasm.rollingUpdate" $pool | nindent 6 }}
  leaderWorkerTemplate:
    size: {{ $pool.nodes }}
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate:
      {{- include "chiasm.pod" (list $root $role $role) | nindent 6 }}
    workerTemplate:
      {{- include "chiasm.pod" (list $root $role (ternary $role (printf "%s-worker" $role) $allServe)) | nindent 6 }}
{{- else }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "chiasm.metadata" (list $root $role) | nindent 2 }}
spec:
  {{- if not $pool.autoscaling.enabled }}
  replicas: {{ $pool.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add $root.Values.model.startupSeconds $root.Values.shutdownSeconds 600 }}
  strategy:
    rollingUpdate:
      {{- include "chiasm.rollingUpdate" $pool | nindent 6 }}
  selector:
    matchLabels:
      {{- include "chiasm.selector" (list $root $role) | nindent 6 }}
  template:
    {{- include "chiasm.pod" (list $root $role $role) | nindent 4 }}
{{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "chiasm.metadata" (list $root $role) | nindent 2 }}
spec:
  {{- if $severalNodes }}
  # A LeaderWorkerSet's pods have no scale to count from.
  minAvailable: {{ mul (sub $pool.replicas 1) (ternary $pool.nodes 1 $allServe) }}
  {{- else }}
  maxUnavailable: 1 # so that a single replica never blocks a node's drain
  {{- end }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "chiasm.selector" (list $root $role) | nindent 6 }}
{{- end }}
