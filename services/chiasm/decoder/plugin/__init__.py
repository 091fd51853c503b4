"""What runs inside vLLM's processes. tests/decoder/test_hook_list.py lists each hook."""
