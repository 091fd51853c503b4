"""OpenAI's chat, responses and completions APIs."""
