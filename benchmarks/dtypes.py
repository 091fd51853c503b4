"""SmolVLM2-256M in float32 and in bfloat16, for speed and for answers."""

import asyncio
import statistics

from benchmarks import ratios, sides
from benchmarks.in_turns import first_token, tokens_per_second
from benchmarks.resizers import images
from tests.support.photos import user
from tests.support.processes import RedisServer

QUESTIONS = ("Describe this picture.", "What colours do you see?", "Write a caption.")
TURNS = 3


def answers(running):
    """Each greedy answer's tokens, with their log-probabilities."""
    asked = [user(image, question, detail="low") for image in images() for question in QUESTIONS]
    serve = running.processes[0]
    replies = [serve.chat(message, max_tokens=32, logprobs=True) for message in asked]
    return [reply.choices[0].logprobs.content for reply in replies]


def compare(exact, rounded):
    changes, num_same = [], 0
    for expected, found in zip(exact, rounded, strict=True):
        for one, other in zip(expected, found, strict=False):
            if one.token != other.token:
                break
            changes.append(abs(one.logprob - other.logprob))
        else:
            num_same += 1
    print(
        f"\n{num_same} of {len(exact)} answers are the same. Until they part, log-probabilities "
        f"differ by {statistics.mean(changes):.3f} on average, and by {max(changes):.2f} at most."
    )


def main():
    print(ratios.processor())
    with (
        RedisServer() as redis,
        sides.Chiasm(redis, dtype="float32").start(1) as exact,
        sides.Chiasm(redis, dtype="bfloat16").start(1) as rounded,
    ):
        both = (exact, rounded)
        compare(*map(answers, both))
        ratios.heading("Work", "float32", "bfloat16", "Ratio")
        turns = [[asyncio.run(first_token(side, n)) for side in both] for n in range(TURNS)]
        ratios.row("First token, new 1080p image, s", *zip(*turns, strict=True))
        for concurrency in (1, 16):
            turns = [
                [asyncio.run(tokens_per_second(side, concurrency, n)) for side in both]
                for n in range(TURNS)
            ]
            label = f"Text-only tokens/s, {concurrency} at once"
            ratios.row(label, *zip(*turns, strict=True), higher_is_better=True)


if __name__ == "__main__":
    main()
