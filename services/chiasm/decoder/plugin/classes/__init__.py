"""What vLLM's classes lack for the tuned families. Each module is imported only for its own."""
