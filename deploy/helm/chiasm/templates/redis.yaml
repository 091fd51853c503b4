{{- if include "chiasm.ownRedis" . }}
{{- $memory := include "chiasm.mebibytes" .Values.redis.memory }}
{{- $password := include "chiasm.redisPassword" . | fromJson }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "chiasm.metadata" (list . "redis") | nindent 2 }}
spec:
  replicas: 1
  strategy: { type: Recreate } # two at once would be two caches; none costs only time
  selector:
    matchLabels:
      {{- include "chiasm.selector" (list . "redis") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "chiasm.selector" (list . "redis") | nindent 8 }}
    spec:
      {{- include "chiasm.podBasics" . | nindent 6 }}
      automountServiceAccountToken: false
      nodeSelector: {{ toJson .Values.redis.nodeSelector }}
      tolerations: {{ toJson .Values.redis.tolerations }}
      containers:
        - name: redis
          image: {{ .Values.redis.image }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [redis-server]
          # The rest of the limit is for clients' buffers and fragmentation.
          args: [
            --maxmemory, {{ div (mul $memory 7) 10 }}mb,
            --maxmemory-policy, allkeys-lru,
            --maxmemory-clients, {{ div $memory 8 }}mb,
            --save, "",
            --requirepass, $(REDISCLI_AUTH),
          ]
          env:
            {{- include "chiasm.secretVariable" (list "REDISCLI_AUTH" $password) | nindent 12 }}
          ports: [{ name: redis, containerPort: 6379 }]
          readinessProbe: { tcpSocket: { port: redis }, periodSeconds: 2, timeoutSeconds: 2 }
          livenessProbe: { exec: { command: [redis-cli, ping] }, timeoutSeconds: 5, failureThreshold: 6 }
          resources:
            requests: { cpu: {{ quote .Values.redis.cpu }}, memory: {{ .Values.redis.memory }} }
            limits: { memory: {{ .Values.redis.memory }} }
          {{- include "chiasm.containerSecurity" . | nindent 10 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "chiasm.metadata" (list . "redis") | nindent 2 }}
spec:
  selector:
    {{- include "chiasm.selector" (list . "redis") | nindent 4 }}
  ports: [{ name: redis, port: 6379 }]
{{- end }}
