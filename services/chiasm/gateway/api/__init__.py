"""The API routes: each translates a request into a job, and the result into a reply."""
