# Kimi-K2.5: a decoder on eight 141 GB GPUs, with tensor and expert parallelism, and two encoders.
# The weights are 554 GiB, 69 GiB a GPU, which leaves no useful KV cache on 80 GB cards: for those,
# see values-multi-node.yaml. Encoders download under 1 GiB, and need cards as quick as an L40S.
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
  # Each worker then reads only its own experts. Tensor parallelism repeats the KV cache on every
  # GPU; add --decode-context-parallel-size 8 to spread it, or set dataParallel.
  engineArgs: [--enable-ep-weight-filter]
redis: { cpu: 2, memory: 64Gi } # 1,200 images of 1080p, at 37 MiB each
