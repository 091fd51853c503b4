"""Turns what an answer must look like into a grammar for llguidance. Nothing here needs torch."""
