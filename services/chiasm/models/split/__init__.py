"""Cuts any of vLLM's classes into an encoder and a decoder, and proves the cut. It needs vLLM."""
