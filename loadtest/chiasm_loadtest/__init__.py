"""A load test for any OpenAI-compatible server. It imports none of Chiasm's services."""
