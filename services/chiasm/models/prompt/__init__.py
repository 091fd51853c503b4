"""From a conversation to token ids. Gateways do it for requests, and engines to prove a split."""
