# Qwen3.5-35B-A3B: a decoder on two 80 GB GPUs, and three encoders as quick as an L40S.
# The language model is 65 GiB in bfloat16. Ten of its 40 layers keep a KV cache, of 20 KiB a token.
# Qwen3.6-35B-A3B has the same sizes.
model:
  name: Qwen/Qwen3.5-35B-A3B
gateway: { replicas: 2 }
preprocessor: { replicas: 2, cpu: 4, memory: 12Gi }
encoder: { replicas: 3 }
decoder:
  cpu: 8
  memory: 64Gi
  sharedMemory: 8Gi
  gpu: { count: 2 }
  withEncoder: false
redis: { memory: 16Gi } # 1,400 images of 1080p, at 8 MiB each
