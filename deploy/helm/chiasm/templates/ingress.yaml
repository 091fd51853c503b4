{{- if .Values.ingress.enabled }}
{{- $host := required "Set ingress.host." .Values.ingress.host }}
{{- $passing := dict
  "nginx.ingress.kubernetes.io/proxy-body-size" "0"
  "nginx.ingress.kubernetes.io/proxy-buffering" "off"
  "nginx.ingress.kubernetes.io/proxy-request-buffering" "off"
  "nginx.ingress.kubernetes.io/proxy-read-timeout" "3600"
}}
{{- if include "chiasm.gatewaySecret" . }}
{{- $_ := set $passing "nginx.ingress.kubernetes.io/backend-protocol" "HTTPS" }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "chiasm.metadata" (list . "gateway") | nindent 2 }}
  # No limit on bodies here: the gateway has its own, and answers with a proper error.
  annotations: {{ mergeOverwrite $passing .Values.ingress.annotations | toJson }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ . }}
  {{- end }}
  {{- with .Values.ingress.tlsSecret }}
  tls: [{ secretName: {{ . }}, hosts: [{{ quote $host }}] }]
  {{- end }}
  rules:
    - host: {{ quote $host }}
      http:
        paths:
          {{- range include "chiasm.publicPaths" . | splitList " " }}
          - path: {{ . }}
            pathType: {{ get (dict "/" "Exact" "/openapi.json" "ImplementationSpecific") . | default "Prefix" }}
            backend:
              service: { name: {{ include "chiasm.name" $ }}-gateway, port: { name: http } }
          {{- end }}
{{- end }}
