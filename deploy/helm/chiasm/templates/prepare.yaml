{{- /*
Nothing random or changing may be rendered, or Argo CD would never be in sync. So the Secret and the
ConfigMap start empty, a Job fills them once, and the other pods wait for that.
*/}}
{{- $name := printf "%s-prepare" (include "chiasm.name" .) }}
{{- $secret := include "chiasm.generatedSecret" . }}
{{- include "chiasm.findVariants" . }}
{{- /* Each model has a Job of its own, so that one whose hub is down holds no other up. */}}
{{- $pinned := dict }}
{{- $jobs := dict }}
{{- range .variants }}
{{- with include "chiasm.commitConfigMap" . }}{{ $_ := set $pinned . true }}{{ end }}
{{- $_ := set $jobs (include "chiasm.preparePod" .) true }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "chiasm.metadata" (list . "generated") | nindent 2 }}
{{- range $configMap, $_ := $pinned }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "chiasm.metadata" (list $ (trimPrefix (printf "%s-" (include "chiasm.name" $)) $configMap)) | nindent 2 }}
{{- end }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "chiasm.metadata" (list . "prepare") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "chiasm.metadata" (list . "prepare") | nindent 2 }}
rules:
  - { apiGroups: [""], resources: [secrets], resourceNames: [{{ $secret }}], verbs: [get, patch] }
  {{- if $pinned }}
  - { apiGroups: [""], resources: [configmaps], resourceNames: {{ keys $pinned | sortAlpha | toJson }}, verbs: [get, patch] }
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "chiasm.metadata" (list . "prepare") | nindent 2 }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }} }
subjects:
  - { kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace }} }
{{- range $pod, $_ := $jobs }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- /* A Job cannot be changed, so each revision and each form of it has its own name. */}}
  {{- include "chiasm.metadata" (list $ (printf "prepare-%s" (print $.Release.Revision $pod | sha256sum | trunc 8))) | nindent 2 }}
spec:
  backoffLimit: 1000 # the hub may be down, or its token yet to be made
  template:
    {{- $pod | nindent 4 }}
{{- end }}

{{- define "chiasm.preparePod" -}}
{{- $pinned := include "chiasm.commitConfigMap" . -}}
{{- $arguments := list "prepare-release" .Values.model.name (include "chiasm.generatedSecret" .) -}}
{{- with $pinned }}{{ $arguments = concat $arguments (list "--config-map" .) }}{{ end -}}
{{- with .Values.model.revision }}{{ $arguments = concat $arguments (list "--revision" .) }}{{ end -}}
metadata:
  labels:
    {{- include "chiasm.selector" (list . "prepare") | nindent 4 }}
  annotations: { sidecar.istio.io/inject: "false", linkerd.io/inject: disabled } # or it never ends
spec:
  {{- include "chiasm.podBasics" . | nindent 2 }}
  serviceAccountName: {{ include "chiasm.name" . }}-prepare
  restartPolicy: OnFailure
  nodeSelector: {{ toJson .Values.gateway.nodeSelector }}
  tolerations: {{ toJson .Values.gateway.tolerations }}
  containers:
    - name: prepare
      {{- include "chiasm.image" (list . "small") | nindent 6 }}
      args: {{ toJson $arguments }}
      resources:
        requests: { cpu: 50m, memory: 128Mi }
        limits: { memory: 512Mi }
      {{- include "chiasm.containerSecurity" . | nindent 6 }}
      {{- /* It reaches the hub as a decoder does: by its token, proxy, mirror or offline cache. */}}
      {{- $decoder := ternary .Values.decoder dict (not (empty $pinned)) }}
      env:
        {{- if $pinned }}
        {{- include "chiasm.secretVariable" (list "HF_TOKEN" .Values.model.tokenSecret) | nindent 8 }}
        {{- end }}
        {{- range $decoder.extraEnv }}
        - {{ toJson . }}
        {{- end }}
      volumeMounts:
        - { name: tmp, mountPath: /tmp }
        {{- if $pinned }}
        - { name: models, mountPath: /models }
        {{- end }}
        {{- range $decoder.extraVolumeMounts }}
        - {{ toJson . }}
        {{- end }}
  volumes:
    - { name: tmp, emptyDir: {} }
    {{- if $pinned }}
    {{- include "chiasm.modelsVolume" . | nindent 4 }}
    {{- end }}
    {{- range $decoder.extraVolumes }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
