"""The API routes: each translates a request into a job, and the result into a reply.

Each API parses its body into one immutable Job, and writes the pipeline's events in its own format.
"""
