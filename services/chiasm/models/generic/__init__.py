"""A model without a tuned family, as the services that have no vLLM know it."""
