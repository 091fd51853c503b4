"""The decoder: vLLM with the language model only. Token ids and embeddings in, token ids out."""
