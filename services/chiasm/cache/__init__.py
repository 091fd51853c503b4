"""Keys, and the bounded Redis cache that they name. No answer depends on the cache."""
