"""Runs a job: picks a decoder, and turns its tokens into events."""
