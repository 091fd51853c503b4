{{/* These allow for absent values, since `helm upgrade --reuse-values` adds no new defaults. */}}
{{- define "chiasm.tenantsSecret" -}}
{{ (.Values.tenantsSecret).name | default "" }}
{{- end }}

{{- define "chiasm.gatewaySecret" -}}
{{ (.Values.tls).gatewaySecret | default "" }}
{{- end }}

{{- define "chiasm.peerSecret" -}}
{{- if (.Values.tls).peerSecret -}}
{{ .Values.tls.peerSecret }}
{{- else if ((.Values.tls).peerIssuer).name -}}
{{ include "chiasm.name" . }}-peers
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
{{ dict "name" (ternary "" (printf "%s-redis" (include "chiasm.name" .)) (empty (include "chiasm.ownRedis" .))) "key" "password" | toJson }}
{{- end -}}
{{- end }}

{{/*
The port without TLS, if a role needs one. Takes the root context and the role. With tenants the
gateway's metrics move there too, since they would tell one tenant about another.
*/}}
{{- define "chiasm.probePort" -}}
{{- $root := first . -}}
{{- if eq (last .) "gateway" -}}
{{ if or (include "chiasm.gatewaySecret" $root) (include "chiasm.tenantsSecret" $root) }}9000{{ end }}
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
