# Kimi-K2.5 as sixteen engines on two nodes of eight 141 GB GPUs. Each engine has its own requests
# and KV cache, and all share the experts. The gateways keep a conversation on its node, and the node
# keeps it on its engine. This needs the LeaderWorkerSet controller, and in practice decoder.rdma.
# Give the encoders cards as quick as an L40S. The other sizes are explained in values-kimi-k2.5.yaml.
model:
  name: moonshotai/Kimi-K2.5
  startupSeconds: 10800
gateway: { replicas: 2, memory: 16Gi }
preprocessor: { replicas: 2, cpu: 4, memory: 16Gi }
encoder: { replicas: 3, memory: 16Gi }
decoder:
  nodes: 2
  dataParallel: 16
  cpu: 48
  memory: 512Gi
  sharedMemory: 32Gi
  gpu: { count: 8 }
  withEncoder: false
  expertParallel: true
  engineArgs: [--enable-ep-weight-filter]
redis: { cpu: 2, memory: 64Gi }
