# The defaults serve SmolVLM2-256M on one GPU. The values-*.yaml files beside this one serve others.

image:
  registry: "" # required: where `make images` pushed chiasm-small, chiasm-cpu and chiasm-gpu
  tag: "" # by default, the chart's appVersion
  digests: {} # in place of the tag, as `make images` prints them: { small: "sha256:...", gpu: ... }
  pullPolicy: IfNotPresent
  pullSecrets: [] # names

model:
  name: HuggingFaceTB/SmolVLM2-256M-Video-Instruct # a hub id, or a folder below /models
  revision: "" # by default main; a branch or tag is resolved once, for all pods and later upgrades
  servedNames: [] # by default, name
  dtype: bfloat16 # stated, so that pools on different cards agree
  maxModelLen: 0 # 0 is the model's own
  textOnly: false # true for a model that takes no media: it needs no preprocessor, encoder or Redis
  encoderImpl: auto # native is Chiasm's own tower, and vllm is vLLM's; auto prefers native
  trustRemoteCode: false # true lets encoders and decoders run the checkpoint's code
  toolCallParser: "" # vLLM's names, as for `vllm serve`
  reasoningParser: ""
  mmProcessorKwargs: {} # such as { max_pixels: 1048576 }
  tokenSecret: { name: "", key: token } # a Hugging Face token
  cacheClaim: "" # a PersistentVolumeClaim for /models; without one, pods download and compile anew
  startupSeconds: 1800 # allowed for downloading and loading

# Several models, or revisions of one, in place of the one above. Each entry has an `id`, and may have
# any key of `model`, and `preprocessor`, `encoder`, `decoder` and `prefill` on top of the pools below.
# An entry with another `name` takes only dtype, tokenSecret, cacheClaim and startupSeconds from `model`.
models: []
#  - id: default # this id keeps the pods of a release that had no `models`
#    weight: 9 # its share among the entries with the same served name; 0 stands by
#  - { id: next, revision: v2, weight: 1 }
#  - id: ocr
#    name: zai-org/GLM-OCR
#    servedNames: [ocr]
#    decoder: { replicas: 2 }
#    gatewayFlags: { max_images: 8 }

apiKeySecret: { name: "", key: keys } # keys with commas between them; by default, one is made
allowAnonymous: false # true opens the API to anyone who reaches it
tenantsSecret: { name: "", key: tenants.yaml } # the file of --tenants; a change needs no restart
tls:
  gatewaySecret: "" # with tls.crt and tls.key, for HTTPS
  # The services use mutual TLS, with a certificate that is made for the release, or one of these.
  peerSecret: "" # with tls.crt for the DNS name "chiasm", tls.key and ca.crt
  peerIssuer: { name: "", kind: Issuer } # cert-manager's, of a kind that also writes ca.crt
  plaintextPeers: false # true turns that off, as for a service mesh that has its own
podSecurityContext: {} # over the chart's, whose ids are 10001, or on OpenShift the project's
discovery: kubernetes # or dns, which needs no RBAC and is slower to see changes
shutdownSeconds: 120 # that running requests get to finish
otlpTracesEndpoint: ""

# The pools have one shape.
gateway:
  replicas: 1
  image: small # small, cpu or gpu
  cpu: 1 # requested, not limited
  memory: 2Gi # both request and limit; the service's byte budgets follow from it
  sharedMemory: 64Mi # /dev/shm, which counts towards memory
  gpu:
    count: 0
    resourceName: nvidia.com/gpu
    spare: false # true if a new pod finds GPUs while the old one still runs
  autoscaling: # needs KEDA and monitoring.prometheusUrl; replicas is then the minimum
    enabled: false
    maxReplicas: 8
    target: 200 # open requests a pod
  nodeSelector: {}
  tolerations: []
  affinity: {}
  runtimeClassName: ""
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}
  serviceAccountName: "" # one of yours, as for a cloud identity; discovery is granted to it
  extraArgs: [] # flags win over what the chart derives
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []

# One decode worker runs for each CPU.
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
    target: 8 # open requests a pod
  nodeSelector: {}
  tolerations: []
  affinity: {}
  runtimeClassName: ""
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}
  serviceAccountName: ""
  extraArgs: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []

# Not deployed while decoder.withEncoder is true.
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
    target: 65536 # waiting patches a pod
    busy: 0.7 # the share of the time that a pod encodes
  nodeSelector: {}
  tolerations: []
  affinity: {}
  runtimeClassName: ""
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}
  serviceAccountName: ""
  extraArgs: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []

# Tensor parallelism spans a pod's GPUs, and pipeline parallelism its nodes. With dataParallel, each
# engine takes an equal part of one pod's GPUs.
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
    target: 4 # sequences waiting for room in the engine, a pod
    busy: 0.5 # the share of the time that a pod reads prompts, or encodes
    sequences: 64 # running in an engine
    kvCache: 0.7 # the share in use
  nodeSelector: {}
  tolerations: []
  affinity: {}
  runtimeClassName: ""
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}
  serviceAccountName: ""
  extraArgs: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
  withEncoder: true # each decoder also runs an encoder, on its first GPU
  nodes: 1 # pods in one decoder; more than 1 needs LeaderWorkerSet
  dataParallel: 1 # engines in one decoder, which share its experts; a multiple of nodes
  expertParallel: false
  # A device plugin's name for RDMA, such as rdma/ib. Without it, nodes talk over TCP.
  rdma: { resourceName: "", count: 1 }
  engineArgs: [] # for vLLM: ["--max-num-seqs", "128"]

# Engines that only read long prompts, and pass the KV blocks to the decoders. They must agree with
# the decoders on the attention backend, the KV cache's dtype, speculation and adapters.
prefill:
  enabled: false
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
    target: 2 # prompts waiting for room in the engine, a pod
    busy: 0.7
    kvCache: 0.7
  nodeSelector: {}
  tolerations: []
  affinity: {}
  runtimeClassName: ""
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}
  serviceAccountName: ""
  extraArgs: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
  nodes: 1
  dataParallel: 1
  expertParallel: false
  rdma: { resourceName: "", count: 1 }
  engineArgs: []

redis:
  image: redis:8.2
  cpu: 1
  memory: 4Gi # 70% of it is maxmemory
  nodeSelector: {}
  tolerations: []
  passwordSecret: { name: "", key: password } # by default, one is made
  # With either of these, no Redis is deployed. Yours needs maxmemory and an evicting policy.
  externalUrl: ""
  externalUrlSecret: { name: "", key: url }

# For files and batches. Without both a database and a bucket, storage is off.
storage:
  databaseUrlSecret: { name: "", key: url } # postgresql://...
  objectStoreUrl: "" # s3://BUCKET/PREFIX
  credentialsSecret: "" # with AWS_* variables; or give gateway.serviceAccountName a cloud identity

service:
  type: ClusterIP
  port: 8000
  ipFamilyPolicy: PreferDualStack # or SingleStack, for a load balancer that cannot do both
  annotations: {}

ingress:
  enabled: false
  className: nginx
  host: ""
  tlsSecret: ""
  annotations: {} # added to those that let ingress-nginx pass large bodies and streams

httpRoute: # the Gateway API's form of an Ingress
  enabled: false
  parentRefs: [] # your Gateway: [{ name: public, namespace: gateways }]
  hostnames: []
  timeoutSeconds: 3600 # for a whole request, and so for a stream
  annotations: {}

networkPolicy:
  enabled: true
  egress: # keeps preprocessors, which fetch URLs, to DNS, this release and public addresses
    enabled: false
    extraRules: [] # for the API server (unless discovery is dns), your Redis, collector or file store

monitoring:
  podMonitor: false # needs the Prometheus Operator, as do the alerts
  alerts: false
  dashboard: false # a ConfigMap for Grafana's sidecar
  labels: {} # that your Prometheus selects monitors and rules by
  runbookUrl: docs/operations.md # where your on-call reads that page; each alert links into it
  firstTokenSeconds: 10 # the 95th percentile above which an alert fires
  prometheusUrl: "" # for autoscaling

test: # `helm test` runs `chiasm verify`, and asks about a picture, by default a drawn one
  verify: true
  sight: true # false for a model that cannot read a sign, such as one with random weights
  imageBase64: ""
  question: What is in this picture?
  expect: "" # a regular expression that the answer must hold

loadtest:
  enabled: false
  args: [--scenario, new-images, --requests, "100", --concurrency, "8"]

extraObjects: [] # templated
