"""Decoders of several nodes or ranks, and decoders with prefillers."""
