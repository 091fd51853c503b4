# Kimi-K2.5: a decoder on eight 141 GB GPUs, with tensor and expert parallelism, and two encoders.
# The weights are 554 GiB, 69 GiB a GPU, which leaves no useful KV cache on 80 GB cards: for those,
# see values-multi-node.yaml. Encoders download under 1 GiB and fit cards of 16 GB.
# Set model.cacheClaim to a ReadWriteMany volume of 650 GiB, or each start downloads it all again.
model:
  name: moonshotai/Kimi-K2.5
  startupSeconds: 10800
gateway: { replicas: 2, memory: 16Gi } # with Redis down, embeddings pass through here
preprocessor: { replicas: 2, cpu: 4, memory: 16Gi }
encoder: { replicas: 2, memory: 16Gi }
decoder:
  cpu: 32
  memory: 512Gi
  sharedMemory: 32Gi
  gpu: { count: 8 }
  withEncoder: false
  expertParallel: true
redis: { cpu: 2, memory: 64Gi } # 1,200 images of 1080p, at 37 MiB each
