"""Turns what an answer must look like into a grammar for llguidance. Nothing here needs torch.

The gateway describes it as a structural tag, which is xgrammar's JSON format for a grammar.
"""
