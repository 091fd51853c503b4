{{- /* An upgrade with --reuse-values has neither key. */}}
{{- if dig "verify" true .Values.test }}
{{- $arguments := list "verify" (ternary "--sight" "--no-sight" (dig "sight" true .Values.test)) }}
{{- range $model, $number := include "chiasm.servedNames" . | fromJson }}
---
apiVersion: v1
kind: Pod
metadata:
  {{- include "chiasm.metadata" (list $ (printf "verify-%v" $number | trimSuffix "-0")) | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  {{- include "chiasm.clientPod" (list $ "verify" (ternary $arguments (concat $arguments (list "--served-model-name" $model)) (empty $.Values.models))) | nindent 2 }}
{{- end }}
{{- end }}
