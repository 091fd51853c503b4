"""Starts vLLM and talks to it, from the service's own process."""
