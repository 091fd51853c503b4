{{- if eq .Values.discovery "kubernetes" }}
{{- $name := printf "%s-discovery" (include "chiasm.name" .) }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "chiasm.metadata" (list . "discovery") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "chiasm.metadata" (list . "discovery") | nindent 2 }}
rules:
  - { apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "chiasm.metadata" (list . "discovery") | nindent 2 }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }} }
subjects:
  - { kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace }} }
  {{- include "chiasm.findVariants" . }}
  {{- $accounts := list .Values.gateway.serviceAccountName }}
  {{- range .variants }}{{ $accounts = append $accounts .Values.preprocessor.serviceAccountName }}{{ end }}
  {{- range compact $accounts | uniq }}
  - { kind: ServiceAccount, name: {{ quote . }}, namespace: {{ $.Release.Namespace }} }
  {{- end }}
{{- end }}
