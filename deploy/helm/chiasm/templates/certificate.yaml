{{- if ((.Values.tls).peerIssuer).name }}
{{- if .Values.tls.peerSecret }}{{ fail "Set tls.peerSecret or tls.peerIssuer, not both." }}{{ end }}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "chiasm.metadata" (list . "peers") | nindent 2 }}
spec:
  secretName: {{ include "chiasm.peerSecret" . }}
  issuerRef: {{ toJson .Values.tls.peerIssuer }}
  # With the namespace, so that two releases with one issuer do not trust each other.
  dnsNames: [{{ include "chiasm.name" . }}.{{ .Release.Namespace }}]
  usages: [digital signature, server auth, client auth]
  privateKey: { algorithm: ECDSA, size: 256, rotationPolicy: Always }
{{- end }}
