{{- define "chiasm.name" -}}
{{- $name := ternary .Release.Name (printf "%s-chiasm" .Release.Name) (contains "chiasm" .Release.Name) -}}
{{- $name | trunc 40 | trimSuffix "-" -}}
{{- end }}

{{/*
The templates below take a list: a context (the root's or a variant's), then a component's name.
A Deployment's selector cannot change, so variants with an id stay clear of the default one's by
another name.
*/}}
{{- define "chiasm.selector" -}}
{{- $id := include "chiasm.ownId" (first .) -}}
app.kubernetes.io/name: {{ ternary "chiasm" "chiasm-model" (empty $id) }}
app.kubernetes.io/instance: {{ (first .).Release.Name }}
app.kubernetes.io/component: {{ last . }}
{{- with $id }}
chiasm-variant: {{ quote . }}
{{- end }}
{{- end }}

{{- define "chiasm.objectName" -}}
{{- $name := list (include "chiasm.name" (first .)) (include "chiasm.ownId" (first .)) (last .) | compact | join "-" -}}
{{- if gt (len $name) (ternary 51 63 (hasSuffix "-group" $name)) -}}
{{- fail (printf "The name %s is too long. Shorten the model's id." $name) -}}
{{- end -}}
{{ $name }}
{{- end }}

{{- define "chiasm.metadata" -}}
{{- $root := first . -}}
name: {{ include "chiasm.objectName" . }}
namespace: {{ $root.Release.Namespace }}
labels:
  {{- include "chiasm.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end }}

{{/* A LeaderWorkerSet's name may have 51 characters. Its controller makes a Service of that name.
Takes the root context and a role. */}}
{{- define "chiasm.groupSuffix" -}}
{{ ternary (printf "%s-group" (trunc 1 (last .))) (printf "%s-group" (last .)) (gt (len (include "chiasm.name" (first .))) 37) }}
{{- end }}

{{/* Selects the release's pods, and below those of all the services. */}}
{{- define "chiasm.ownPods" -}}
matchLabels:
  app.kubernetes.io/instance: {{ .Release.Name }}
matchExpressions:
  - { key: app.kubernetes.io/name, operator: In, values: [chiasm, chiasm-model] }
{{- end }}

{{- define "chiasm.servicePods" -}}
{{ include "chiasm.ownPods" . }}
  - key: app.kubernetes.io/component
    operator: In
    values: [gateway, preprocessor, encoder, decoder, decoder-worker, prefill, prefill-worker]
{{- end }}

{{/* What an Ingress or an HTTPRoute lets through, with spaces between. */}}
{{- define "chiasm.publicPaths" -}}
/v1 /v2/rerank /rerank /score /tokenize /detokenize /version /openapi.json /playground /
{{- end }}

{{- define "chiasm.port" -}}
{{ get (dict "gateway" 8000 "preprocessor" 8001 "encoder" 8002 "decoder" 8003 "prefill" 8003) . }}
{{- end }}

{{- define "chiasm.image" -}}
{{- $root := first . -}}
{{- $registry := required "Set image.registry to where `make images` pushed the images." $root.Values.image.registry -}}
{{- $digests := $root.Values.image.digests | default dict -}}
{{- if $digests -}}
image: {{ $registry }}/chiasm-{{ last . }}@{{ get $digests (last .) | required (printf "image.digests lacks %s." (last .)) }}
{{- else -}}
image: {{ $registry }}/chiasm-{{ last . }}:{{ $root.Values.image.tag | default $root.Chart.AppVersion }}
{{- end }}
imagePullPolicy: {{ $root.Values.image.pullPolicy }}
{{- end }}

{{- define "chiasm.peers" -}}
{{- $root := first . -}}
{{- $domain := ternary ".svc" "" (eq $root.Values.discovery "dns") -}}
{{ $root.Values.discovery }}:///{{ include "chiasm.objectName" . }}.{{ $root.Release.Namespace }}{{ $domain }}:{{ include "chiasm.port" (last .) }}
{{- end }}

{{- define "chiasm.mebibytes" -}}
{{ mul (regexFind "[0-9]+" .) (ternary 1024 1 (hasSuffix "Gi" .)) }}
{{- end }}

{{- define "chiasm.wholeCpus" -}}
{{- $text := toString . -}}
{{ divf (trimSuffix "m" $text) (ternary 1000 1 (hasSuffix "m" $text)) | ceil | int }}
{{- end }}

{{- define "chiasm.ownRedis" -}}
{{- $takesMedia := not .Values.model.textOnly -}}
{{- if .Values.models -}}
{{- include "chiasm.findVariants" . -}}
{{- $takesMedia = false -}}
{{- range .variants }}{{ $takesMedia = or $takesMedia (not .Values.model.textOnly) }}{{ end -}}
{{- end -}}
{{ if and $takesMedia (not (or .Values.redis.externalUrl .Values.redis.externalUrlSecret.name)) }}true{{ end }}
{{- end }}

{{/* What Pod Security "restricted" asks of a pod, and of a container. */}}
{{- define "chiasm.podBasics" -}}
enableServiceLinks: false # a Service named "vllm" or "chiasm" would set variables that we read
{{- $context := dict "runAsNonRoot" true "fsGroupChangePolicy" "OnRootMismatch" "seccompProfile" (dict "type" "RuntimeDefault") }}
{{- /* OpenShift gives each project its own ids, and admits no others. */}}
{{- if not (.Capabilities.APIVersions.Has "security.openshift.io/v1") }}
{{- $context = merge $context (dict "runAsUser" 10001 "runAsGroup" 10001 "fsGroup" 10001) }}
{{- end }}
{{- range $name, $value := .Values.podSecurityContext }}{{ $_ := set $context $name $value }}{{ end }}
securityContext: {{ toJson $context }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "chiasm.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
{{- end }}

{{/* Takes a variable's name and a {name, key} of the values. */}}
{{- define "chiasm.secretVariable" -}}
{{- if (last .).name }}
- name: {{ first . }}
  valueFrom:
    secretKeyRef: {{ toJson (last .) }}
{{- end }}
{{- end }}

{{/* The ConfigMap that holds the model's commit. Empty for a folder, or if the values give one. */}}
{{- define "chiasm.commitConfigMap" -}}
{{- $revision := .Values.model.revision | default "" -}}
{{- if and (not .Values.models) (regexMatch `^\w[\w.-]*/\w[\w.-]*$` .Values.model.name) (not (regexMatch "^[0-9a-f]{40}$" $revision)) -}}
{{ include "chiasm.name" . }}-commit-{{ printf "%s@%s" .Values.model.name $revision | sha256sum | trunc 8 }}
{{- end -}}
{{- end }}

{{- define "chiasm.modelsVolume" -}}
- name: models
  {{- with .Values.model.cacheClaim }}
  persistentVolumeClaim: { claimName: {{ . }} }
  {{- else }}
  emptyDir: {}
  {{- end }}
{{- end }}

{{/* Surging needs GPUs to spare. Without them it would wait for ever, so the old pod goes first. */}}
{{- define "chiasm.rollingUpdate" -}}
{{- $surge := or .gpu.spare (not .gpu.count) -}}
maxSurge: {{ ternary 1 0 $surge }}
maxUnavailable: {{ ternary 0 1 $surge }}
{{- end }}

{{/* The label matchers that pick a release's or a variant's series, given the chart's PodMonitor. */}}
{{- define "chiasm.series" -}}
namespace="{{ .Release.Namespace }}",chiasm_release="{{ .Release.Name }}"{{ with .Values.variant }},variant="{{ . }}"{{ end }}
{{- end }}

{{/* A pod that calls the gateway. Takes the root context, a component's name and arguments. */}}
{{- define "chiasm.clientPod" -}}
{{- $root := first . -}}
{{- $https := include "chiasm.gatewaySecret" $root -}}
{{ include "chiasm.podBasics" $root }}
automountServiceAccountToken: false
restartPolicy: Never
containers:
  - name: {{ index . 1 }}
    {{- include "chiasm.image" (list $root "small") | nindent 4 }}
    args: {{ last . | toStrings | toJson }}
    env:
      - name: CHIASM_URL
        value: {{ include "chiasm.scheme" $root }}://{{ include "chiasm.name" $root }}-gateway:{{ $root.Values.service.port }}
      {{- if $https }}
      - { name: SSL_CERT_FILE, value: /etc/chiasm/https/ca.crt }
      {{- end }}
      {{- include "chiasm.secretVariable" (list "CHIASM_API_KEY" (include "chiasm.apiKey" $root | fromJson)) | nindent 6 }}
    resources:
      requests: { cpu: 100m, memory: 128Mi }
      limits: { memory: 2Gi }
    {{- include "chiasm.containerSecurity" . | nindent 4 }}
    volumeMounts:
      - { name: tmp, mountPath: /tmp }
      {{- if $https }}
      - { name: https, mountPath: /etc/chiasm/https }
      {{- end }}
volumes:
  - { name: tmp, emptyDir: {} }
  {{- if $https }}
  - { name: https, secret: { secretName: {{ quote $https }}, optional: true, items: [{ key: ca.crt, path: ca.crt }] } }
  {{- end }}
{{- end }}
