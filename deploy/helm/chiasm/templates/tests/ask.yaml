{{- /* Random weights may never end an answer, so it has a limit. */}}
{{- $arguments := list "ask" .Values.test.question "--detail" "low" "--max-tokens" 64 "--expect" .Values.test.expect }}
{{- with .Values.test.imageBase64 }}
{{- if gt (len .) 100000 }}{{ fail "test.imageBase64 must be under 100 kB." }}{{ end }}
{{- $arguments = concat $arguments (list "--image" (printf "data:;base64,%s" (nospace .))) }}
{{- end }}
{{- range $model, $number := include "chiasm.servedNames" . | fromJson }}
---
apiVersion: v1
kind: Pod
metadata:
  {{- include "chiasm.metadata" (list $ (printf "test-%v" $number | trimSuffix "-0")) | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  {{- include "chiasm.clientPod" (list $ "test" (ternary $arguments (concat $arguments (list "--served-model-name" $model)) (empty $.Values.models))) | nindent 2 }}
{{- end }}
