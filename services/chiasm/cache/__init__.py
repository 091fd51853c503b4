"""The Redis cache of embeddings, and its keys. No answer depends on the cache."""
