{{- $route := .Values.httpRoute | default dict }}
{{- if $route.enabled }}
{{- if not $route.parentRefs }}{{ fail "Set httpRoute.parentRefs to your Gateway." }}{{ end }}
{{- if and (include "chiasm.gatewaySecret" .) (not (contains `"kind":"BackendTLSPolicy"` (toJson .Values.extraObjects))) }}
{{- fail "With tls.gatewaySecret, an HTTPRoute needs a BackendTLSPolicy in extraObjects, or it would send plain HTTP." }}
{{- end }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "chiasm.metadata" (list . "gateway") | nindent 2 }}
  {{- with $route.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  parentRefs: {{ toJson $route.parentRefs }}
  {{- with $route.hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - matches:
        {{- range include "chiasm.publicPaths" . | splitList " " }}
        - path: { type: {{ ternary "Exact" "PathPrefix" (eq . "/") }}, value: {{ . }} }
        {{- end }}
      timeouts: { request: {{ int ($route.timeoutSeconds | default 3600) }}s } # many controllers would end a stream after 15
      backendRefs:
        - { name: {{ include "chiasm.name" . }}-gateway, port: {{ .Values.service.port }} }
{{- end }}
