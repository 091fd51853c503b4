# On top of values-cpu.yaml: small enough for two cores and 20 GiB, even while pods surge.
model: { maxModelLen: 2048 }
gateway: { cpu: 0.05 }
preprocessor: { cpu: 0.05, memory: 2Gi }
encoder: { cpu: 0.1, memory: 2Gi }
decoder: { cpu: 0.1 }
redis: { cpu: 0.05, memory: 128Mi }
test: { question: "What animal is this?", expect: '\bcat\b' }
loadtest:
  args: [--scenario, repeats, --detail, low, --image-size, 320x240, --output-tokens, "4",
    --concurrency, "2", --requests, "5000", --output, /dev/stdout]
