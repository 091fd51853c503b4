"""Every field of the SDKs' and vLLM's requests is taken, refused, or known to change no answer."""

from importlib import import_module

import pytest

from chiasm.gateway.api.anthropic.request import MessagesRequest
from chiasm.gateway.api.fields import HINTS
from chiasm.gateway.api.openai.chat import ChatRequest
from chiasm.gateway.api.openai.completions import CompletionRequest
from chiasm.gateway.api.openai.responses import ResponsesRequest
from chiasm.gateway.api.unsupported import UNSUPPORTED
from chiasm.runtime.errors import InvalidRequest
from tests.support.replies import HELLO

HARMLESS = {
    "say who asks or pays": "user metadata safety_identifier request_id session_id access_programs "
    "billing_policy user_profile_id workspace_id fallback_credit_token",
    "tune speed": "service_tier speed priority prediction stream_interval inference_geo "
    "server_timeout_minutes cache_control prompt_cache_key prompt_cache_options "
    "prompt_cache_retention diagnostics",
    "concern storage, which only responses have": "store storage_routing",
    "act only with a field that is refused": "background_options max_tool_calls truncation_side "
    "routed_experts_prompt_start return_mm_kwargs betas",
    "act only when a provider's policy declines": "fallbacks",
    "act only on slow tokenizers": "spaces_between_special_tokens",
}
THEIRS = {
    "openai.types.chat.completion_create_params:CompletionCreateParamsStreaming": ChatRequest,
    "openai.types.completion_create_params:CompletionCreateParamsStreaming": CompletionRequest,
    "openai.types.responses.response_create_params:ResponseCreateParamsStreaming": ResponsesRequest,
    "anthropic.types.message_create_params:MessageCreateParamsStreaming": MessagesRequest,
    "anthropic.types.beta.message_create_params:MessageCreateParamsStreaming": MessagesRequest,
    "vllm.entrypoints.openai.chat_completion.protocol:ChatCompletionRequest": ChatRequest,
    "vllm.entrypoints.openai.completion.protocol:CompletionRequest": CompletionRequest,
    "vllm.entrypoints.openai.responses.protocol:ResponsesRequest": ResponsesRequest,
}


@pytest.mark.parametrize(("theirs", "ours"), THEIRS.items())
def test_no_field_is_unclassed(theirs, ours):
    module, name = theirs.split(":")
    kind = getattr(import_module(module), name)
    fields = set(getattr(kind, "model_fields", None) or kind.__annotations__)
    assert {"model", "temperature"} & fields
    known = {*ours.model_fields, *UNSUPPORTED, *HINTS, *" ".join(HARMLESS.values()).split()}
    assert fields - known == set()


def test_a_thread_is_refused_since_its_client_sends_no_history():
    with pytest.raises(InvalidRequest, match=r"thread .* whole conversation"):
        MessagesRequest.parse({"messages": HELLO, "thread": {"type": "continue"}})
