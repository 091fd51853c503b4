"""Fields of OpenAI's, vLLM's and other servers' APIs that would change the answer.

A route that does not declare one of them refuses it, unless it is "", [] or a value listed here.
"""

import json
from collections.abc import Sequence

from chiasm.runtime.errors import InvalidRequest

# Each field, with the values that ask for nothing and so are accepted.
UNSUPPORTED: dict[str, Sequence[object]] = {
    # OpenAI
    "audio": (),
    "modalities": (["text"],),
    "functions": (),
    "function_call": ("none",),
    "web_search_options": (),
    "moderation": (),
    "best_of": (1,),
    "echo": (False,),
    "suffix": (),
    "previous_response_id": (),
    "conversation": (),
    "context_management": (),
    "background": (False,),
    "truncation": ("disabled",),
    "image": ({},),
    # Anthropic
    "thread": (),
    "compaction": (),
    "container": (),
    "resumption": ({"type": "disabled"},),
    # Fields that only some of our routes take
    "include_reasoning": (True,),
    "prompt": (),
    "messages": (),
    "tools": (),
    "response_format": ({"type": "text"},),
    "logprobs": (False,),
    "max_completion_tokens": (),
    "max_output_tokens": (),
    "continue_final_message": (False,),
    "add_generation_prompt": (True,),
    # vLLM
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "truncate_prompt_tokens": (),
    "prompt_logprobs": (),
    "logprob_token_ids": (),
    "allowed_token_ids": (),
    "bad_words": (),
    "documents": (),
    "chat_template": (),
    "media_io_kwargs": ({},),
    "mm_payload": (),
    "prompt_embeds": (),
    "thinking_token_budget": (),
    "repetition_detection": (),
    "watermarking": (False,),
    "logits_processors": (),
    "vllm_xargs": ({},),
    "kv_transfer_params": (),
    "ec_transfer_params": (),
    "return_tokens_as_token_ids": (False,),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "structural_tag": (),
    "previous_input_messages": (),
    "enable_response_messages": (False,),
    "return_prompt_text": (False,),
    "return_token_offsets": (False,),
    "return_weight_versions": (False,),
    # transformers, SGLang and llama.cpp
    "max_new_tokens": (),
    "n_predict": (-1,),
    "do_sample": (True,),
    "num_beams": (1,),
    "no_repeat_ngram_size": (0,),
    "typical_p": (1,),
    "top_a": (0,),
    "mirostat": (0,),
    "repeat_penalty": (1,),
    "regex": (),
    "ebnf": (),
    "grammar": (),
    "json_schema": (),
    "lora_path": (),
}
INSTEAD = {
    "functions": "Send tools.",
    "function_call": "Send tool_choice.",
    "previous_response_id": "Only /v1/responses takes it.",
    "conversation": "Send previous_response_id to /v1/responses.",
    "thread": "Send the whole conversation each time.",
    "max_new_tokens": "Send max_tokens.",
    "n_predict": "Send max_tokens.",
    "repeat_penalty": "Send repetition_penalty.",
    "guided_json": "Send response_format.",
    "json_schema": "Send response_format.",
    "guided_regex": "Send structured_outputs.regex.",
    "regex": "Send structured_outputs.regex.",
    "guided_choice": "Send structured_outputs.choice.",
    "lora_path": "Name the adapter in model.",
}


def unsupported(name: str) -> InvalidRequest:
    neutral = "".join(f", or send {json.dumps(value)}" for value in UNSUPPORTED[name])
    advice = INSTEAD.get(name, f"Leave it out{neutral}.")
    return InvalidRequest(f"{name} is not supported here. {advice}", name, "unsupported_parameter")
