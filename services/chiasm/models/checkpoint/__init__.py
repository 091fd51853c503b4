"""A model's files and tensors, whatever its family."""
