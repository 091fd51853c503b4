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


question = {"type": "text", "text": "What do we feed this animal?"}
messages = [{"role": "user", "content": [picture(sys.argv[1]), question]}]
options = {"model": client.models.list().data[0].id, "temperature": 0, "max_tokens": 100}
options |= {"tools": [pydantic_function_tool(LookUpDiet)], "parallel_tool_calls": False}

# The small default model was not trained on tools, so it must be made to call one. It often picks
# the wrong animal.
reply = client.chat.completions.parse(messages=messages, tool_choice="required", **options)
(call,) = reply.choices[0].message.tool_calls
animal = call.function.parsed_arguments.animal
print(f"{call.function.name}({animal}) -> {DIETS[animal]}")

result = {
    "role": "tool",
    "tool_call_id": call.id,
    "content": f"We feed a {animal} {DIETS[animal]}.",
}
messages += [reply.choices[0].message, result, {"role": "user", "content": "So what does it eat?"}]
reply = client.chat.completions.create(messages=messages, tool_choice="none", **options)
print(reply.choices[0].message.content.strip())
