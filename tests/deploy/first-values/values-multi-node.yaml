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
redis: { cpu: 2, memory: 64Gi }
