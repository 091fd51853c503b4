{{- if .Values.models }}
{{- include "chiasm.findVariants" . }}
{{- $entries := list }}
{{- range $variant := .variants }}
{{- $model := .Values.model }}
{{- $entry := dict
  "id" .Values.variant
  "weight" (dig "weight" 1 .Values)
  "model" $model.name
  "served_model_name" ($model.servedNames | default list | toStrings)
  "decoder_peers" (include "chiasm.peers" (list . "decoder"))
}}
{{- if not $model.textOnly }}{{ $_ := set $entry "preprocessor_peers" (include "chiasm.peers" (list . "preprocessor")) }}{{ end }}
{{- if (.Values.prefill).enabled }}{{ $_ := set $entry "prefiller_peers" (include "chiasm.peers" (list . "prefill")) }}{{ end }}
{{- /* A branch's commit is not known yet. The gateway then follows the decoders'. */}}
{{- $revision := ternary $model.revision "" (empty (include "chiasm.commitConfigMap" .)) }}
{{- range $flag, $value := dict "revision" $revision "encoder_impl" $model.encoderImpl "reasoning_parser" $model.reasoningParser "mm_processor_kwargs" $model.mmProcessorKwargs }}
{{- if $value }}{{ $_ := set $entry $flag $value }}{{ end }}
{{- end }}
{{- $entries = append $entries (merge $entry (.Values.gatewayFlags | default dict)) }}
{{- end }}
apiVersion: v1
kind: ConfigMap # gateways read it again when it changes, so they need no restart
metadata:
  {{- include "chiasm.metadata" (list . "models") | nindent 2 }}
data:
  models.yaml: |
    {{- toYaml (dict "models" $entries) | nindent 4 }}
{{- end }}
