"""Aria: a SigLIP tower, a projector of learned queries, and a MoE decoder."""
