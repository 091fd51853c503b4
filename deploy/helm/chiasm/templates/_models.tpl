{{/*
Sets .variants of the root context, to one context for each entry of `models`. Its values are those
of a release with that model alone, so that every other template need know only one model. They also
have `variant`, the entry's id, and the entry's `weight` and `gatewayFlags`.
*/}}
{{- define "chiasm.findVariants" -}}
{{- if not .variants }}
{{- $variants := list }}
{{- $ids := dict }}
{{- $pools := list "preprocessor" "encoder" "decoder" "prefill" }}
{{- range $entry := .Values.models | default (list dict) }}
{{- $values := omit $.Values "models" | deepCopy }}
{{- /* A revision, names, parsers and trust in a checkpoint's code are of one model. */}}
{{- if ne (.name | default $values.model.name) $values.model.name }}
{{- $_ := set $values "model" (pick $values.model "dtype" "tokenSecret" "cacheClaim" "startupSeconds") }}
{{- end }}
{{- range $key, $value := deepCopy $entry }}
{{- if has $key $pools }}
{{- $_ := set $values $key (mergeOverwrite (get $values $key | default dict) $value) }}
{{- else if has $key (list "weight" "gatewayFlags") }}
{{- $_ := set $values $key $value }}
{{- else if eq $key "tokenSecret" }}
{{- $_ := set $values.model $key (merge $value (dict "key" "token")) }}
{{- else if eq $key "id" }}
{{- if hasKey $ids $value }}{{ fail (printf "Two models have the id %s." $value) }}{{ end }}
{{- $_ := set $ids $value true }}
{{- $_ := set $values "variant" $value }}
{{- else }}
{{- $_ := set $values.model $key $value }}
{{- end }}
{{- end }}
{{- $variants = append $variants (dict "Values" $values "Release" $.Release "Chart" $.Chart "Capabilities" $.Capabilities) }}
{{- end }}
{{- $_ := set . "variants" $variants }}
{{- end }}
{{- end }}

{{/* Sets .pools of the root context, to a context and a role for each pool that is deployed. */}}
{{- define "chiasm.findPools" -}}
{{- include "chiasm.findVariants" . }}
{{- $pools := list (list (omit . "pools") "gateway") }}
{{- range $variant := .variants }}
{{- range include "chiasm.roles" $variant | splitList " " }}
{{- $pools = append $pools (list $variant .) }}
{{- end }}
{{- end }}
{{- $_ := set . "pools" $pools }}
{{- end }}

{{/* A variant's pools, with spaces between. */}}
{{- define "chiasm.roles" -}}
{{ if not .Values.model.textOnly }}preprocessor {{ if not .Values.decoder.withEncoder }}encoder {{ end }}{{ end }}{{ if (.Values.prefill).enabled }}prefill {{ end }}decoder
{{- end }}

{{/* What sets a variant's objects apart. The id "default" keeps those of a release without `models`. */}}
{{- define "chiasm.ownId" -}}
{{ if ne (.Values.variant | default "default") "default" }}{{ .Values.variant }}{{ end }}
{{- end }}

{{/* A variant's first name in the API. */}}
{{- define "chiasm.servedName" -}}
{{ .Values.model.servedNames | default (list .Values.model.name) | first }}
{{- end }}

{{/* The names of all models, as a JSON object of their positions. */}}
{{- define "chiasm.servedNames" -}}
{{- include "chiasm.findVariants" . }}
{{- $names := dict }}
{{- range .variants }}
{{- $name := include "chiasm.servedName" . }}
{{- if not (hasKey $names $name) }}{{ $_ := set $names $name (len $names) }}{{ end }}
{{- end }}
{{- toJson $names }}
{{- end }}
