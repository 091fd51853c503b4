"""`chiasm tiny-model`: checkpoints of real architectures with random weights, for tests."""
