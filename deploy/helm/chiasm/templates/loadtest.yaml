{{- if .Values.loadtest.enabled }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- /* A Job cannot be changed, so each revision of the release gets its own. */}}
  {{- include "chiasm.metadata" (list . (printf "loadtest-%d" .Release.Revision)) | nindent 2 }}
spec:
  backoffLimit: 0
  template:
    metadata:
      labels:
        {{- include "chiasm.selector" (list . "loadtest") | nindent 8 }}
    spec:
      {{- $metrics := printf "http://%s-gateway-metrics:9000/metrics" (include "chiasm.name" .) }}
      {{- $arguments := concat (list "loadtest" "--wait" (int .Values.model.startupSeconds) "--metrics-url" $metrics) .Values.loadtest.args }}
      {{- include "chiasm.clientPod" (list . "loadtest" $arguments) | nindent 6 }}
{{- end }}
