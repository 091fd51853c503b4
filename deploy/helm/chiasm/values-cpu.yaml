# SmolVLM2-256M without a GPU, on about 5 CPUs and 11 GiB.
# In float32 the tower is 0.35 GiB and the language model 0.6 GiB, beside torch's own 0.7 GiB and a
# KV cache of 0.7 GiB. A tile takes about two seconds on two cores, so ask with `detail: "low"`.
model:
  dtype: float32 # bfloat16 is several times slower on most CPUs
  startupSeconds: 600
gateway: { cpu: 0.5, memory: 1Gi }
preprocessor: { cpu: 1, memory: 2Gi }
encoder:
  image: cpu
  cpu: 2
  memory: 3Gi
  gpu: { count: 0 }
  autoscaling: { target: 16384 }
decoder:
  image: cpu
  cpu: 1
  memory: 4Gi
  sharedMemory: 256Mi
  gpu: { count: 0 }
  withEncoder: false
redis: { cpu: 0.25, memory: 512Mi } # 2,000 tiles of 144 KiB
