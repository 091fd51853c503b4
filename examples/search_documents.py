"""Answers a question from PDFs: python examples/search_documents.py "Who signed?" a.pdf b.pdf

The server needs an embedder, a reranker and a chat model, as in docs/documents.md.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import pypdfium2
from describe_photo import client

SHORTLIST = 3  # pages that the reranker reads

question, *paths = sys.argv[1:]
models = {model.task: model.id for model in client.models.list()}

# 1. Upload each file once. From here on, a page is its file's id and its number.
pages = {}
for path in map(Path, paths):
    file = client.files.create(file=path, purpose="user_data")
    for number in range(1, len(pypdfium2.PdfDocument(path)) + 1):
        # "low" answers in seconds on a CPU. Leave it out for small print.
        page = {"file_id": file.id, "pages": str(number), "detail": "low"}
        pages[f"{path}, page {number}"] = {"type": "file", "file": page}

# 2. Embed every page in a batch, which gives way to live requests.
lines = [
    json.dumps({"custom_id": name, "body": {"model": models["embed"], "input": [page]}})
    for name, page in pages.items()
]
file = client.files.create(file=("pages.jsonl", "\n".join(lines).encode()), purpose="batch")
batch = client.batches.create(
    input_file_id=file.id, endpoint="/v1/embeddings", completion_window="24h"
)
while batch.status in ("validating", "in_progress", "finalizing"):
    time.sleep(1)
    batch = client.batches.retrieve(batch.id)
if batch.error_file_id or not batch.output_file_id:
    sys.exit(client.files.content(batch.error_file_id).text if batch.error_file_id else str(batch))
index = {
    line["custom_id"]: line["response"]["body"]["data"][0]["embedding"]
    for line in map(json.loads, client.files.content(batch.output_file_id).iter_lines())
}

# 3. Search. A real program would keep the index in a vector database.
query = client.embeddings.create(model=models["embed"], input=question).data[0].embedding
nearest = sorted(index, key=lambda name: -np.dot(index[name], query))[:SHORTLIST]

# 4. Rerank those pages, and ask about the best.
body = {"model": models["classify"], "query": question, "documents": [pages[n] for n in nearest]}
best = nearest[client.post("/rerank", body=body, cast_to=object)["results"][0]["index"]]
reply = client.chat.completions.create(
    model=models["generate"],
    messages=[{"role": "user", "content": [pages[best], {"type": "text", "text": question}]}],
    temperature=0,
    max_tokens=100,
)
print(f"{reply.choices[0].message.content.strip()} ({best})")
