# Qwen3-VL-30B-A3B: a decoder on two 80 GB GPUs, and three encoders as quick as an L40S.
# The language model is 57 GiB in bfloat16, and a token's KV cache 96 KiB, so one GPU would not hold
# a full context of 262,144 tokens. Embeddings carry deepstack, and are four times the model's width.
model:
  name: Qwen/Qwen3-VL-30B-A3B-Instruct
gateway: { replicas: 2 }
preprocessor: { replicas: 2, cpu: 4, memory: 12Gi }
encoder: { replicas: 3 }
decoder:
  cpu: 8
  memory: 64Gi
  sharedMemory: 8Gi
  gpu: { count: 2 }
  withEncoder: false
redis: { memory: 32Gi } # 700 images of 1080p, at 32 MiB each
