# Aria: a decoder on two 80 GB GPUs, and an encoder on a card as quick as an A100.
# The language model is 46 GiB in bfloat16, and a token's KV cache 280 KiB. One GPU would hold little
# more than one full context of 65,536 tokens; two hold about five.
model:
  name: rhymes-ai/Aria
gateway: { replicas: 2 }
preprocessor: { replicas: 2, cpu: 4, memory: 12Gi }
decoder:
  cpu: 8
  memory: 64Gi
  sharedMemory: 8Gi
  gpu: { count: 2 }
  withEncoder: false
redis: { memory: 8Gi } # 4,500 images, at 1.25 MiB each
