{{/* These allow for absent values, since `helm upgrade --reuse-values` adds no new defaults. */}}
{{- define "chiasm.tenantsSecret" -}}
{{ (.Values.tenantsSecret).name | default "" }}
{{- end }}

{{- define "chiasm.gatewaySecret" -}}
{{ (.Values.tls).gatewaySecret | default "" }}
{{- end }}

{{/* The Secret that prepare.yaml fills with an API key, Redis's password and a certificate. */}}
{{- define "chiasm.generatedSecret" -}}
{{ include "chiasm.name" . }}-generated
{{- end }}

{{/* A {name, key} as JSON. The name is empty for an open API. */}}
{{- define "chiasm.apiKey" -}}
{{- if .Values.allowAnonymous -}}
{{- if or .Values.apiKeySecret.name (include "chiasm.tenantsSecret" .) -}}
{{- fail "Set allowAnonymous, or apiKeySecret and tenantsSecret, not both." -}}
{{- end -}}
{{ toJson (dict "name" "") }}
{{- else if .Values.apiKeySecret.name -}}
{{ toJson .Values.apiKeySecret }}
{{- else -}}
{{ toJson (dict "name" (include "chiasm.generatedSecret" .) "key" "api-key") }}
{{- end -}}
{{- end }}

{{- define "chiasm.peerSecret" -}}
{{- $tls := .Values.tls | default dict -}}
{{- if and $tls.plaintextPeers (or $tls.peerSecret ($tls.peerIssuer).name) -}}
{{- fail "Set tls.plaintextPeers, or tls.peerSecret or tls.peerIssuer, not both." -}}
{{- else if $tls.peerSecret -}}
{{ $tls.peerSecret }}
{{- else if ($tls.peerIssuer).name -}}
{{ include "chiasm.name" . }}-peers
{{- else if not $tls.plaintextPeers -}}
{{ include "chiasm.generatedSecret" . }}
{{- end -}}
{{- end }}

{{- define "chiasm.scheme" -}}
{{ if include "chiasm.gatewaySecret" . }}https{{ else }}http{{ end }}
{{- end }}

{{/* A {name, key} as JSON. The name is empty for an external Redis without one. */}}
{{- define "chiasm.redisPassword" -}}
{{- if (.Values.redis.passwordSecret).name -}}
{{ toJson .Values.redis.passwordSecret }}
{{- else -}}
{{ dict "name" (ternary "" (include "chiasm.generatedSecret" .) (empty (include "chiasm.ownRedis" .))) "key" "redis-password" | toJson }}
{{- end -}}
{{- end }}

{{/*
The port without TLS, if a role needs one. Takes the root context and the role. The gateway's
metrics are there too, since they need no key and the API's port may be public.
*/}}
{{- define "chiasm.probePort" -}}
{{- $root := first . -}}
{{- if eq (last .) "gateway" -}}
9000
{{- else if include "chiasm.peerSecret" $root -}}
{{ add (include "chiasm.port" (last .)) 2000 }}
{{- end -}}
{{- end }}

{{/* The Secrets that a role mounts, by their folder below /etc/chiasm, as JSON. */}}
{{- define "chiasm.mountedSecrets" -}}
{{- $root := first . -}}
{{- $secrets := dict "peers" (include "chiasm.peerSecret" $root) -}}
{{- if eq (last .) "gateway" -}}
{{- $_ := set $secrets "tenants" (include "chiasm.tenantsSecret" $root) -}}
{{- $_ := set $secrets "https" (include "chiasm.gatewaySecret" $root) -}}
{{- end -}}
{{- range $folder, $name := $secrets }}{{ if not $name }}{{ $_ := unset $secrets $folder }}{{ end }}{{ end -}}
{{ toJson $secrets }}
{{- end }}
