"""Has the model call a tool about a photo: python examples/call_tool.py cat.jpg"""

import sys
from typing import Literal

from describe_photo import client, picture
from openai import pydantic_function_tool
from pydantic import BaseModel

DIETS = {"cat": "fish", "dog": "biscuits", "horse": "hay"}


class LookUpDiet(BaseModel):
    """Says what our shelter feeds an animal."""

    animal: Literal["dog", "cat", "horse"]


question = {"type": "text", "text": "What animal is this, and what do we feed it?"}
messages = [{"role": "user", "content": [picture(sys.argv[1]), question]}]
options = {"model": client.models.list().data[0].id, "tools": [pydantic_function_tool(LookUpDiet)]}
options |= {"temperature": 0, "parallel_tool_calls": False}

# "required" works on every family. Kimi-K2.5 can also decide by itself, with "auto".
reply = client.chat.completions.parse(messages=messages, tool_choice="required", **options)
(call,) = reply.choices[0].message.tool_calls
animal = call.function.parsed_arguments.animal
print(f"{call.function.name}({animal}) -> {DIETS[animal]}")

result = {
    "role": "tool",
    "tool_call_id": call.id,
    "content": f"We feed a {animal} {DIETS[animal]}.",
}
messages += [reply.choices[0].message, result]
reply = client.chat.completions.create(
    messages=messages, tool_choice="none", max_tokens=60, **options
)
print(reply.choices[0].message.content.strip())
