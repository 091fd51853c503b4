image:
  registry: ""
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []
model:
  name: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
  revision: ""
  servedNames: []
  dtype: bfloat16
  maxModelLen: 0
  tokenSecret: { name: "", key: token }
  cacheClaim: ""
  startupSeconds: 1800
apiKeySecret: { name: "", key: keys }
discovery: kubernetes
shutdownSeconds: 120
otlpTracesEndpoint: ""
gateway:
  replicas: 1
  image: small
  cpu: 1
  memory: 2Gi
  sharedMemory: 64Mi
  gpu:
    count: 0
    resourceName: nvidia.com/gpu
    spare: false
  autoscaling:
    enabled: false
    maxReplicas: 8
    target: 200
  nodeSelector: {}
  tolerations: []
  affinity: {}
  runtimeClassName: ""
  priorityClassName: ""
  podAnnotations: {}
  extraArgs: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
preprocessor:
  replicas: 1
  image: small
  cpu: 2
  memory: 6Gi
  sharedMemory: 64Mi
  gpu:
    count: 0
    resourceName: nvidia.com/gpu
    spare: false
  autoscaling:
    enabled: false
    maxReplicas: 8
    target: 8
  nodeSelector: {}
  tolerations: []
  affinity: {}
  runtimeClassName: ""
  priorityClassName: ""
  podAnnotations: {}
  extraArgs: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
encoder:
  replicas: 1
  image: gpu
  cpu: 2
  memory: 8Gi
  sharedMemory: 64Mi
  gpu:
    count: 1
    resourceName: nvidia.com/gpu
    spare: false
  autoscaling:
    enabled: false
    maxReplicas: 8
    target: 65536
  nodeSelector: {}
  tolerations: []
  affinity: {}
  runtimeClassName: ""
  priorityClassName: ""
  podAnnotations: {}
  extraArgs: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
decoder:
  replicas: 1
  image: gpu
  cpu: 4
  memory: 16Gi
  sharedMemory: 1Gi
  gpu:
    count: 1
    resourceName: nvidia.com/gpu
    spare: false
  autoscaling:
    enabled: false
    maxReplicas: 8
    target: 4
  nodeSelector: {}
  tolerations: []
  affinity: {}
  runtimeClassName: ""
  priorityClassName: ""
  podAnnotations: {}
  extraArgs: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
  withEncoder: true
  nodes: 1
  expertParallel: false
  engineArgs: []
redis:
  image: redis:8.2
  cpu: 1
  memory: 4Gi
  nodeSelector: {}
  tolerations: []
  externalUrl: ""
  externalUrlSecret: { name: "", key: url }
service:
  type: ClusterIP
  port: 8000
  annotations: {}
ingress:
  enabled: false
  className: nginx
  host: ""
  tlsSecret: ""
  annotations: {}
networkPolicy:
  enabled: true
monitoring:
  podMonitor: false
  alerts: false
  dashboard: false
  labels: {}
  prometheusUrl: ""
test:
  imageBase64: ""
  question: What is in this picture?
  expect: ""
loadtest:
  enabled: false
  args: [--scenario, new-images, --requests, "100", --concurrency, "8"]
extraObjects: []
