"""The encoder: packs units into batches, runs the tower and writes embeddings to the cache."""
