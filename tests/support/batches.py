"""Batches, by the official client."""

import json
import time

from tests.support.processes import wait_until
from tests.support.replies import CHAT

ENDED = ("completed", "failed", "cancelled", "expired")


def line(name, **body):
    body = {"model": "chat", "messages": [{"role": "user", "content": str(name)}]} | body
    return json.dumps({"custom_id": str(name), "method": "POST", "url": CHAT, "body": body})


def submit(gateway, lines, endpoint=CHAT, **more):
    content = lines if isinstance(lines, bytes) else "\n".join(lines).encode()
    file = gateway.client.files.create(file=("in.jsonl", content), purpose="batch")
    return gateway.client.batches.create(
        input_file_id=file.id, endpoint=endpoint, completion_window="24h", **more
    )


def once(gateway, batch, condition=lambda batch: batch.status in ENDED, timeout_s=60):
    def found():
        time.sleep(0.1)
        return condition(now := gateway.client.batches.retrieve(batch.id)) and now

    return wait_until(found, timeout_s)


def results(gateway, batch):
    """The successes and the failures by custom_id. No line may stand twice."""
    texts = [
        gateway.client.files.content(f).text if f else ""
        for f in (batch.output_file_id, batch.error_file_id)
    ]
    good, bad = ([json.loads(text) for text in file.splitlines()] for file in texts)
    counts = batch.request_counts
    assert (len(good), len(bad)) == (counts.completed, counts.failed)
    assert len({result["custom_id"] for result in good + bad}) == counts.total == len(good + bad)
    return ({result["custom_id"]: result for result in some} for some in (good, bad))
