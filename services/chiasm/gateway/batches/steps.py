"""The two steps that one gateway does for a whole batch: its validation, and its end."""

from collections.abc import AsyncIterator
from contextlib import closing
from tempfile import TemporaryFile

from chiasm.gateway.batches.lines import as_text
from chiasm.gateway.batches.validation import Validation, read_chunk
from chiasm.runtime.concurrency import in_thread_if
from chiasm.storage.batches import SERVED, Batch, LeaseLost
from chiasm.storage.files import File
from chiasm.storage.objects import Stored
from chiasm.storage.rows import now
from chiasm.storage.storage import Storage

UNANSWERED = {
    "cancelled": ("batch_cancelled", "the batch was cancelled before it was answered"),
    "expired": ("batch_expired", "the batch expired before it was answered"),
}


async def validate(storage: Storage, batch: Batch) -> None:
    check, contents = Validation(batch.endpoint, batch.details[SERVED]), list[Stored]()
    source = await storage.files.get(batch.tenant, batch.input_file_id)
    try:
        with TemporaryFile() as file:
            async for part in storage.objects.read(source.content):
                await in_thread_if(True, file.write, part)
            file.seek(0)
            with closing(check.chunks(file)) as chunks:
                while chunk := await in_thread_if(True, next, chunks, b""):
                    contents.append(await storage.objects.write_bytes(chunk))
    except Exception:
        await storage.objects.discard(contents)
        raise
    if not check.errors:
        try:
            await storage.batches.begin(batch, check.model, contents, check.num_lines)
            return
        except LeaseLost:
            await storage.objects.discard(contents)
            raise
    await storage.objects.discard(contents)
    await storage.batches.end(batch, "failed", {}, errors={"object": "list", "data": check.errors})


async def finalize(storage: Storage, batch: Batch) -> None:
    """Joins the chunks' results into the output file and the error file."""
    status, chunks = batch.stop_reason or "completed", await storage.batches.chunks_of(batch)

    async def successes() -> AsyncIterator[bytes]:
        for chunk in chunks:
            if chunk.errors_start:
                yield (await storage.objects.read_bytes(chunk.content))[: chunk.errors_start]

    async def failures() -> AsyncIterator[bytes]:
        for chunk in chunks:
            if chunk.errors_start == chunk.num_bytes:
                continue
            content = await storage.objects.read_bytes(chunk.content)
            if chunk.errors_start is not None:
                yield content[chunk.errors_start :]
            else:
                for line in read_chunk(content, batch.endpoint):
                    yield as_text(line.failure(*UNANSWERED[status]))

    outputs = {}
    for kind, lines in (("output", successes()), ("error", failures())):
        if (content := await storage.objects.write(lines)).num_bytes:
            name, expiry = f"{batch.id}_{kind}.jsonl", now() + batch.output_expires_after
            outputs[f"{kind}_file_id"] = File(
                batch.tenant, name, "batch_output", "application/jsonl", expiry, content=content
            )
    await storage.batches.end(batch, status, outputs)
