{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "chiasm.metadata" (list . "internal") | nindent 2 }}
spec:
  podSelector:
    {{- include "chiasm.ownPods" . | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    # The engine's own ports check no credentials.
    - from:
        - podSelector:
            {{- include "chiasm.servicePods" . | nindent 12 }}
    - ports: [{ port: http }, { port: metrics }]
{{- end }}
{{- $egress := .Values.networkPolicy.egress | default dict }}
{{- if $egress.enabled }}
{{- if and (eq .Values.discovery "kubernetes") (not $egress.extraRules) }}
{{- fail "networkPolicy.egress needs discovery: dns, or a rule for the API server in its extraRules." }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "chiasm.metadata" (list . "egress") | nindent 2 }}
spec:
  podSelector:
    {{- include "chiasm.ownPods" . | nindent 4 }}
      - { key: app.kubernetes.io/component, operator: In, values: [preprocessor] }
  policyTypes: [Egress]
  egress:
    - ports: [{ port: 53, protocol: UDP }, { port: 53, protocol: TCP }]
    - to:
        - podSelector:
            {{- include "chiasm.ownPods" . | nindent 12 }}
    - to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 100.64.0.0/10, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]
        - ipBlock: { cidr: "2000::/3" }
    {{- range $egress.extraRules }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
