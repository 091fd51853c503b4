"""`chiasm run-batch`: a file of requests in OpenAI's batch format, to a file of answers."""
