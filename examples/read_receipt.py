"""Reads a receipt into a schema: python examples/read_receipt.py receipt.png"""

import sys

from describe_photo import client, picture
from pydantic import BaseModel


class Receipt(BaseModel):
    shop: str
    total: float


prompt = {
    "type": "text",
    "text": "Give the name of the shop and the total of this receipt as JSON.",
}
reply = client.chat.completions.parse(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": [picture(sys.argv[1]), prompt]}],
    response_format=Receipt,
    temperature=0,
)
print(reply.choices[0].message.parsed.model_dump_json())
