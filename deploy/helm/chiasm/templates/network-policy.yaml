{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "chiasm.metadata" (list . "internal") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: chiasm
      app.kubernetes.io/instance: {{ .Release.Name }}
  policyTypes: [Ingress]
  ingress:
    # Redis, gRPC and the engine's own ports check no credentials, so only our services reach them.
    - from:
        - podSelector:
            {{- include "chiasm.servicePods" . | nindent 12 }}
    - ports: [{ port: http }, { port: metrics }]
{{- end }}
