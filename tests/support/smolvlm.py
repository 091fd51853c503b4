"""transformers' SmolVLM, as the reference."""

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor, SmolVLMImageProcessorPil


class SmolVlmReference:
    def __init__(self, model):
        self.processor = AutoProcessor.from_pretrained(model)
        self.processor.image_processor = SmolVLMImageProcessorPil.from_pretrained(model)
        self.model = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)

    def inputs(self, *turns, split=True):
        """Each turn is a role, then texts and images."""
        messages = [
            {
                "role": role,
                "content": [
                    {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
                    for part in parts
                ],
            }
            for role, *parts in turns
        ]
        images = [part for _, *parts in turns for part in parts if not isinstance(part, str)]
        return self.processor(
            text=self.processor.apply_chat_template(messages, add_generation_prompt=True),
            images=[images] if images else None,
            do_image_splitting=split,
            return_tensors="pt",
        )

    def answer(self, *turns, split=True, max_tokens=16):
        """The prompt's ids and the greedy answer's."""
        inputs = self.inputs(*turns, split=split)
        output = self.model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)
        length = inputs["input_ids"].shape[1]
        return output[0, :length].tolist(), output[0, length:].tolist()
