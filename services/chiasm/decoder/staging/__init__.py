"""Gets the embeddings that the engine claims, and holds them in shared memory."""
