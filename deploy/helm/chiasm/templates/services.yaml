apiVersion: v1
kind: Service
metadata:
  {{- include "chiasm.metadata" (list . "gateway") | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  ipFamilyPolicy: {{ .Values.service.ipFamilyPolicy | default "PreferDualStack" }}
  selector:
    {{- include "chiasm.selector" (list . "gateway") | nindent 4 }}
  ports:
    - { name: http, port: {{ .Values.service.port }}, targetPort: http }
---
apiVersion: v1
kind: Service # apart from the one above, which may be public
metadata:
  {{- include "chiasm.metadata" (list . "gateway-metrics") | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "chiasm.selector" (list . "gateway") | nindent 4 }}
  ports:
    - { name: metrics, port: 9000 }
{{- include "chiasm.findVariants" . }}
{{- range $root := .variants }}
{{- $roles := include "chiasm.roles" . | splitList " " }}
{{- range $role := ternary (append $roles "encoder" | uniq) $roles (has "preprocessor" $roles) }}
{{- $pods := ternary "decoder" $role (and (eq $role "encoder") $root.Values.decoder.withEncoder) }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "chiasm.metadata" (list $root $role) | nindent 2 }}
spec:
  clusterIP: None # callers choose a pod for each call themselves
  selector:
    {{- include "chiasm.selector" (list $root $pods) | nindent 4 }}
  ports:
    - { name: grpc, port: {{ include "chiasm.port" $role }} }
{{- end }}
{{- end }}
