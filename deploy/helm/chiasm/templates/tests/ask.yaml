{{- $arguments := list "ask" .Values.test.question "--detail" "low" "--expect" .Values.test.expect }}
{{- with .Values.test.imageBase64 }}
{{- if gt (len .) 100000 }}{{ fail "test.imageBase64 must be under 100 kB." }}{{ end }}
{{- $arguments = concat $arguments (list "--image" (printf "data:;base64,%s" (nospace .))) }}
{{- end }}
apiVersion: v1
kind: Pod
metadata:
  {{- include "chiasm.metadata" (list . "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  {{- include "chiasm.clientPod" (list . "test" $arguments) | nindent 2 }}
