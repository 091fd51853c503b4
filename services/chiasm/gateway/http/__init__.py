"""HTTP itself: bodies, keys, errors, event streams and the server."""
