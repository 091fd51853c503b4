{{/* The pod template of every service. Takes the root context, a role and a component's name. */}}
{{- define "chiasm.pod" -}}
{{- $root := first . -}}
{{- $role := index . 1 -}}
{{- $values := $root.Values -}}
{{- $pool := get $values $role -}}
{{- $port := include "chiasm.port" $role | int -}}
{{- /* The others parse what clients send, so they get neither the hub's token nor the weights. */ -}}
{{- $hasWeights := has $role (list "encoder" "decoder" "prefill") -}}
{{- $watches := and (eq $values.discovery "kubernetes") (not $hasWeights) -}}
{{- $probed := include "chiasm.probePort" (list $root $role) | default $port | int -}}
{{- $secrets := include "chiasm.mountedSecrets" (list $root $role) | fromJson -}}
{{- $alive := dict "grpc" (dict "port" $probed "service" "liveness") -}}
{{- $ready := dict "grpc" (dict "port" $probed) -}}
{{- if eq $role "gateway" -}}
{{- $alive = dict "httpGet" (dict "path" "/health" "port" $probed) -}}
{{- $ready = dict "httpGet" (dict "path" "/ready" "port" $probed) -}}
{{- end -}}
{{- /* A pod that waits for a decoder or an encoder must not be restarted for that. */ -}}
{{- $started := ternary $ready $alive $hasWeights -}}
{{- $listsModels := and (eq $role "gateway") $values.models -}}
{{- $preStopSeconds := 5 -}}
metadata:
  labels:
    {{- $labels := include "chiasm.selector" (list $root (last .)) | fromYaml }}
    {{- $annotations := $pool.podAnnotations | default dict | deepCopy }}
    {{- if ne $role "gateway" }} {{- /* for the PodMonitor */}}
    {{- $_ := set $labels "chiasm-variant" ($values.variant | default "default") }}
    {{- $_ := set $annotations "chiasm-model" (include "chiasm.servedName" $root) }}
    {{- end }}
    {{- toYaml $labels | nindent 4 }}
    {{- range $name, $value := $pool.podLabels }}
    {{- if hasKey $labels $name }}
    {{- fail (printf "%s.podLabels cannot set %s, by which the chart finds its pods." $role $name) }}
    {{- end }}
    {{ quote $name }}: {{ quote $value }}
    {{- end }}
  {{- with $annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  {{- include "chiasm.podBasics" $root | nindent 2 }}
  automountServiceAccountToken: {{ $watches }}
  {{- if $pool.serviceAccountName }}
  serviceAccountName: {{ quote $pool.serviceAccountName }}
  {{- else if $watches }}
  serviceAccountName: {{ include "chiasm.name" $root }}-discovery
  {{- end }}
  terminationGracePeriodSeconds: {{ add $preStopSeconds $values.shutdownSeconds 15 }}
  {{- range $key := list "nodeSelector" "tolerations" "affinity" "runtimeClassName" "priorityClassName" }}
  {{- with get $pool $key }}
  {{ $key }}: {{ toJson . }}
  {{- end }}
  {{- end }}
  topologySpreadConstraints:
    - topologyKey: kubernetes.io/hostname
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels:
          {{- include "chiasm.selector" (list $root (last .)) | nindent 10 }}
  containers:
    - name: {{ $role }}
      {{- include "chiasm.image" (list $root $pool.image) | nindent 6 }}
      args: {{ prepend $pool.extraArgs (ternary "decoder" $role (eq $role "prefill")) | toStrings | toJson }}
      env:
        {{- $settings := include "chiasm.settings" (list $root $role) | fromYaml }}
        {{- with $settings.Error }}{{ fail . }}{{ end }}
        {{- range $name, $value := $settings }}
        {{- if $value }}
        - { name: CHIASM_{{ $name }}, value: {{ quote $value }} }
        {{- end }}
        {{- end }}
        {{- with include "chiasm.commitConfigMap" $root }}
        - { name: CHIASM_REVISION, valueFrom: { configMapKeyRef: { name: {{ . }}, key: commit } } }
        {{- end }}
        {{- if $hasWeights }}
        {{- include "chiasm.secretVariable" (list "HF_TOKEN" $values.model.tokenSecret) | nindent 8 }}
        {{- end }}
        {{- if eq $role "gateway" }}
        {{- include "chiasm.secretVariable" (list "CHIASM_API_KEY" (include "chiasm.apiKey" $root | fromJson)) | nindent 8 }}
        {{- include "chiasm.secretVariable" (list "CHIASM_DATABASE_URL" (($values.storage).databaseUrlSecret | default dict)) | nindent 8 }}
        {{- else }}
        {{- include "chiasm.secretVariable" (list "CHIASM_REDIS_URL" $values.redis.externalUrlSecret) | nindent 8 }}
        {{- include "chiasm.secretVariable" (list "CHIASM_REDIS_PASSWORD" (include "chiasm.redisPassword" $root | fromJson)) | nindent 8 }}
        {{- end }}
        {{- range $pool.extraEnv }}
        - {{ toJson . }}
        {{- end }}
      {{- if and (eq $role "gateway") ($values.storage).credentialsSecret }}
      envFrom: [{ secretRef: { name: {{ quote $values.storage.credentialsSecret }} } }]
      {{- end }}
      ports:
        {{- if eq $role "gateway" }}
        - { name: http, containerPort: {{ $port }} }
        - { name: metrics, containerPort: {{ $probed }} }
        {{- else }}
        - { name: grpc, containerPort: {{ $port }} }
        - { name: metrics, containerPort: {{ add $port 1000 }} }
        {{- end }}
        {{- if and $pool.withEncoder (not $values.model.textOnly) }}
        - { name: encoder, containerPort: {{ include "chiasm.port" "encoder" }} }
        {{- end }}
      startupProbe:
        {{- toYaml $started | nindent 8 }}
        periodSeconds: 2
        timeoutSeconds: 2
        failureThreshold: {{ div $values.model.startupSeconds 2 }}
      readinessProbe:
        {{- toYaml $ready | nindent 8 }}
        periodSeconds: 3
        timeoutSeconds: 3
      livenessProbe:
        {{- toYaml $alive | nindent 8 }}
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 6
      lifecycle:
        preStop: # callers learn that the pod is going while it still takes their calls
          sleep: { seconds: {{ $preStopSeconds }} }
      resources:
        requests: { cpu: {{ quote $pool.cpu }}, memory: {{ $pool.memory }} }
        limits:
          memory: {{ $pool.memory }}
          {{- if $pool.gpu.count }}
          {{ $pool.gpu.resourceName }}: {{ $pool.gpu.count }}
          {{- end }}
          {{- with ($pool.rdma).resourceName }}
          {{ . }}: {{ $pool.rdma.count | default 1 }}
          {{- end }}
      {{- include "chiasm.containerSecurity" . | nindent 6 }}
      volumeMounts:
        {{- if $hasWeights }}
        - { name: models, mountPath: /models }
        {{- end }}
        {{- if $listsModels }}
        - { name: chiasm-models, mountPath: /etc/chiasm/models, readOnly: true }
        {{- end }}
        - { name: tmp, mountPath: /tmp }
        - { name: shm, mountPath: /dev/shm }
        {{- range $folder, $_ := $secrets }}
        - { name: chiasm-{{ $folder }}, mountPath: /etc/chiasm/{{ $folder }}, readOnly: true }
        {{- end }}
        {{- range $pool.extraVolumeMounts }}
        - {{ toJson . }}
        {{- end }}
  volumes:
    {{- if $hasWeights }}
    {{- include "chiasm.modelsVolume" $root | nindent 4 }}
    {{- end }}
    {{- if $listsModels }}
    - { name: chiasm-models, configMap: { name: {{ include "chiasm.name" $root }}-models } }
    {{- end }}
    - { name: tmp, emptyDir: {} }
    - { name: shm, emptyDir: { medium: Memory, sizeLimit: {{ $pool.sharedMemory }} } }
    {{- range $folder, $name := $secrets }}
    - name: chiasm-{{ $folder }}
      secret:
        secretName: {{ quote $name }}
        defaultMode: 288 # 0440
        {{- if eq $folder "peers" }}
        items: # not the Secret's other keys; the pod waits until these exist
          {{- range list "tls.crt" "tls.key" "ca.crt" }}
          - { key: {{ . }}, path: {{ . }} }
          {{- end }}
        {{- end }}
    {{- end }}
    {{- range $pool.extraVolumes }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
