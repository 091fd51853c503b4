# Kimi-K2.5 with one decoder over two nodes of eight 80 GB GPUs, 35 GiB of weights a GPU.
# Each node is a pipeline stage, so only activations cross the network. This needs the
# LeaderWorkerSet controller. Set decoder.rdma if the nodes have it, and give the encoders cards as
# quick as an A100. The other sizes are explained in values-kimi-k2.5.yaml.
model:
  name: moonshotai/Kimi-K2.5
  startupSeconds: 10800
gateway: { replicas: 2, memory: 16Gi }
preprocessor: { replicas: 2, cpu: 4, memory: 16Gi }
encoder: { replicas: 2, memory: 16Gi }
decoder:
  nodes: 2
  cpu: 32
  memory: 512Gi
  sharedMemory: 32Gi
  gpu: { count: 8 }
  withEncoder: false
  expertParallel: true
  engineArgs: [--enable-ep-weight-filter]
redis: { cpu: 2, memory: 64Gi }
