"""The gateway's side of a request's files: it has them prepared, and passes embeddings on."""
