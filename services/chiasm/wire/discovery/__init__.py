"""Finds a pool's addresses: fixed, by DNS, or from Kubernetes."""
