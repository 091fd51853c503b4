{{- /* An upgrade with --reuse-values has neither key. */}}
{{- if dig "verify" true .Values.test }}
{{- $arguments := list "verify" (ternary "--sight" "--no-sight" (dig "sight" true .Values.test)) }}
apiVersion: v1
kind: Pod
metadata:
  {{- include "chiasm.metadata" (list . "verify") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  {{- include "chiasm.clientPod" (list . "verify" $arguments) | nindent 2 }}
{{- end }}
