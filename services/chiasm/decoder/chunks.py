"""How long a busy decoder lets a stream's tokens gather. A message costs the decoder and the
gateway about the same, however many tokens it holds, and vLLM merges those not yet read."""

MESSAGES_PER_S = 4000  # from one decoder; about a third of what a core of a gateway can relay
MIN_DELAY_S = 0.01  # a shorter wait would gather nothing, since a step takes about as long


def chunk_delay_s(num_streams: int, max_delay_s: float) -> float:
    delay_s = min(num_streams / MESSAGES_PER_S, max_delay_s)
    return delay_s if delay_s >= MIN_DELAY_S else 0
