"""What runs inside vLLM's processes. docs/vllm.md lists each hook."""
