"""The gateway: the OpenAI API in front of the preprocessors and the decoders."""
