"""The work behind /v1/batches."""
