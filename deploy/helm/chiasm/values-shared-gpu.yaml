# Kimi-VL on two 80 GB GPUs, each with a decoder and an encoder. Prefer this to giving an encoder a
# whole GPU of the decoder's class, which it would seldom fill.
# The encoder is capped at 10% of the card, 8 GiB: 0.8 for the tower, the rest for its batches. The
# engine takes 82%. Kubernetes gives a GPU to one container, so both run in one.
model:
  name: moonshotai/Kimi-VL-A3B-Instruct
gateway: { replicas: 2 }
preprocessor: { replicas: 2, cpu: 4, memory: 12Gi }
decoder:
  replicas: 2 # so that one serves while the other is updated
  cpu: 10
  memory: 56Gi
  withEncoder: true
  extraArgs: [--encoder-gpu-memory-fraction, "0.1"]
redis: { memory: 16Gi }
