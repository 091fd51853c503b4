{{- $series := include "chiasm.series" . }}
{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "chiasm.metadata" (list . "metrics") | nindent 2 }}
    {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    {{- include "chiasm.servicePods" . | nindent 4 }}
  podMetricsEndpoints:
    - port: metrics
      interval: 15s
      relabelings:
        - { targetLabel: chiasm_release, replacement: {{ $.Release.Name }} }
        - { targetLabel: service, sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component] }
        # Gateways have neither, and label their own series.
        - { targetLabel: model, sourceLabels: [__meta_kubernetes_pod_annotation_chiasm_model] }
        - { targetLabel: variant, sourceLabels: [__meta_kubernetes_pod_label_chiasm_variant] }
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "chiasm.metadata" (list . "alerts") | nindent 2 }}
    {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  groups:
    - name: chiasm
      rules:
        {{- range (.Files.Get "files/alerts.yaml" | fromYamlArray) }}
        - alert: {{ .alert }}
          expr: {{ replace "SERIES" $series .expr | replace "FIRST_TOKEN_SECONDS" (toString ($.Values.monitoring.firstTokenSeconds | default 10)) | quote }}
          for: {{ .for }}
          labels: { severity: {{ .severity }}, namespace: {{ $.Release.Namespace }}, chiasm_release: {{ $.Release.Name }} }
          annotations:
            summary: {{ quote .summary }}
            runbook_url: {{ printf "%s#%s" ($.Values.monitoring.runbookUrl | default "docs/operations.md") (lower .alert) | quote }}
        {{- end }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
{{- $panels := list }}
{{- range $index, $panel := .Files.Get "files/panels.yaml" | fromYamlArray }}
{{- $target := dict "refId" "A" "expr" (replace "SERIES" $series .expr | replace "OF_MODEL" `model=~"$model"`) "legendFormat" (.legend | default .title) }}
{{- $place := dict "x" (mul (mod $index 3) 8) "y" (mul (div $index 3) 8) "w" 8 "h" 8 }}
{{- $panels = append $panels (dict
  "id" (add1 $index) "type" "timeseries" "title" .title "gridPos" $place "targets" (list $target)
  "datasource" (dict "type" "prometheus" "uid" "${source}")
  "fieldConfig" (dict "defaults" (dict "unit" .unit "min" 0))
) }}
{{- end }}
{{- $title := printf "Chiasm: %s/%s" .Release.Namespace .Release.Name }}
{{- $source := dict "name" "source" "label" "Prometheus" "type" "datasource" "query" "prometheus" }}
{{- $model := dict
  "name" "model" "label" "Model" "type" "query" "datasource" (dict "type" "prometheus" "uid" "${source}")
  "query" (printf "label_values(chiasm_peers{%s}, model)" $series) "refresh" 2 "multi" true "includeAll" true "allValue" ".*"
  "current" (dict "text" "All" "value" "$__all")
}}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "chiasm.metadata" (list . "dashboard") | nindent 2 }}
    grafana_dashboard: "1"
data:
  chiasm-{{ .Release.Namespace }}-{{ .Release.Name }}.json: {{ dict
    "title" $title "uid" (sha256sum $title | trunc 16) "schemaVersion" 39 "refresh" "30s"
    "time" (dict "from" "now-1h" "to" "now") "templating" (dict "list" (list $source $model)) "panels" $panels
    | toJson | quote }}
{{- end }}
