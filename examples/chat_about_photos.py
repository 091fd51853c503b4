"""A streamed chat about several photos: python examples/chat_about_photos.py a.jpg b.jpg"""

import sys

from describe_photo import client, picture

model = client.models.list().data[0].id
messages, unsent = [], [picture(path) for path in sys.argv[1:]]
print("Type a question on each line; Ctrl-D ends.", file=sys.stderr)

for question in sys.stdin:
    messages.append(
        {"role": "user", "content": [*unsent, {"type": "text", "text": question.strip()}]}
    )
    unsent, answer = [], ""
    stream = client.chat.completions.create(
        model=model, messages=messages, temperature=0, stream=True
    )
    for chunk in stream:
        piece = chunk.choices[0].delta.content or ""
        answer += piece
        print(piece, end="", flush=True)
    # The history carries the photos again, but from the second turn on they are cached.
    print(f"\n[{stream.response.headers['server-timing']}]")
    messages.append({"role": "assistant", "content": answer.strip()})
