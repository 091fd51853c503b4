# Kimi-VL-A3B: a decoder on one 80 GB GPU, and two encoders on cards as quick as an L40S.
# The language model is 30 GiB in bfloat16, and a token's KV cache 30 KiB, so about a million tokens
# fit beside it. The tower is 0.8 GiB. Encoders need bfloat16, so Ampere or later.
model:
  name: moonshotai/Kimi-VL-A3B-Instruct
gateway: { replicas: 2 }
preprocessor: { replicas: 2, cpu: 4, memory: 12Gi }
encoder: { replicas: 2 }
decoder:
  cpu: 8
  memory: 48Gi
  withEncoder: false
redis: { memory: 16Gi } # 2,800 images of 1080p, at 4 MiB each
