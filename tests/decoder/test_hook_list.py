"""Every place where Chiasm changes vLLM or relies on its internals."""

import re

from tests.support.manual import ROOT

DECODER = ROOT / "services/chiasm/decoder"
# What each hook does, its code below DECODER, and the test that fails if it stops acting.
HOOKS = [
    (
        "vLLM's class is built with no tower",
        "plugin/loader.py",
        "system/any_model/test_refusals.py",
        "test_a_decoder_starts_without_the_towers_tensors",
    ),
    (
        "The check of the tensors that it loads",
        "plugin/loader.py",
        "system/any_model/test_refusals.py",
        "test_a_head_without_weights_stops_the_decoder",
    ),
    (
        "A prompt enters as if a processor had made it",
        "engine/prompts.py",
        "system/end_to_end/test_qwen.py",
        "test_the_comparison_notices_plain_positions_and_missing_deepstack",
    ),
    (
        "A tuned family's engine has no processor",
        "plugin/spans.py",
        "system/end_to_end/test_families.py",
        "test_greedy_tokens_and_logprobs",
    ),
    (
        "A class for Aria",
        "plugin/classes/aria.py",
        "system/end_to_end/test_families.py",
        "test_greedy_tokens_and_logprobs",
    ),
    (
        "Experts that no adapter changes keep their usual kernel",
        "plugin/loader.py",
        "system/end_to_end/test_checkpoints.py",
        "test_a_model_with_experts_and_an_adapter",
    ),
    (
        "Kimi's classes take adapters",
        "plugin/classes/kimi.py",
        "system/end_to_end/test_checkpoints.py",
        "test_a_model_with_experts_and_an_adapter",
    ),
    (
        "SmolVLM's class takes pipeline stages",
        "plugin/classes/smolvlm.py",
        "system/staging/test_layouts.py",
        "test_text_and_images_in_any_order",
    ),
    (
        "vLLM's parsers run without its server",
        "parsers.py",
        "system/any_model/test_parsers.py",
        "test_reasoning_text_and_a_call_come_apart",
    ),
    (
        "Workers load staged embeddings",
        "plugin/connector.py",
        "system/staging/test_layouts.py",
        "test_text_and_images_in_any_order",
    ),
    (
        "A step ends before a missing embedding",
        "plugin/scheduler.py",
        "system/staging/test_layouts.py",
        "test_prefill_goes_up_to_a_late_image_and_others_keep_moving",
    ),
    (
        "The tenants' order in the waiting queue",
        "plugin/fairness.py",
        "system/staging/test_hooks.py",
        "test_a_tenants_request_passes_anothers_queue",
    ),
    (
        "The same, when vLLM wraps its queue",
        "plugin/fairness.py",
        "system/pools/test_decoder_shares.py",
        "test_a_tenants_request_passes_anothers_queue_in_the_engine",
    ),
    (
        "A sequence is paused for a tenant below its share",
        "plugin/fairness.py",
        "system/staging/test_hooks.py",
        "test_a_tenant_below_its_share_pauses_one_of_anothers_answers",
    ),
    (
        "Batches give way to live requests",
        "plugin/fairness.py",
        "system/staging/test_hooks.py",
        "test_live_requests_take_every_place_from_a_batch",
    ),
    (
        "An answer goes on from a lost decoder's tokens",
        "plugin/scheduler.py",
        "system/staging/test_resuming.py",
        "test_a_stream_that_is_cut_equals_one_that_is_not",
    ),
    (
        "A pooling model's task and parameters",
        "engine/pooling.py",
        "system/search/test_text.py",
        "test_coheres_client_reranks",
    ),
    (
        "The check of a reranker's head",
        "plugin/loader.py",
        "system/search/test_refusals.py",
        "test_a_head_that_would_be_wrong_stops_the_decoder",
    ),
    (
        "A long uncached prompt is left to a prefiller",
        "plugin/scheduler.py",
        "system/end_to_end/test_split.py",
        "test_only_a_long_uncached_prompt_is_split_and_only_the_prefiller_gets_its_image",
    ),
    (
        "Our grammar backend, in place of vLLM's and its validation",
        "plugin/grammar.py",
        "system/staging/test_hooks.py",
        "test_the_engine_enforces_our_grammar",
    ),
    (
        "NIXL's address, and its check of the model's path",
        "plugin/nixl.py",
        "system/end_to_end/test_split.py",
        "test_the_stage_is_timed_and_choices_share_one_transfer",
    ),
    (
        "NIXL neither pins nor spins on a CPU",
        "plugin/nixl.py",
        "system/end_to_end/test_split.py",
        "test_an_idle_engine_keeps_its_cores_and_does_not_spin",
    ),
    (
        "A node that only runs workers",
        "engine/worker_node.py",
        "system/staging/test_layouts.py",
        "test_text_and_images_in_any_order",
    ),
    (
        "Whether other nodes' ranks are busy",
        "engine/engine.py",
        "system/end_to_end/test_data_parallel.py",
        "test_a_rank_on_each_of_two_nodes_of_which_one_starts_late",
    ),
    (
        "The compile cache's key",
        "engine/engine.py",
        "system/end_to_end/test_data_parallel.py",
        "test_a_restart_finds_its_compile_cache_and_the_log_tells_of_the_start",
    ),
    (
        "The engine ends with its decoder",
        "engine/imports.py",
        "system/pools/test_faults.py",
        "test_an_engine_ends_when_its_decoder_alone_is_killed",
    ),
    (
        "A CPU's engine is forked ahead of time",
        "engine/standby.py",
        "system/staging/test_hooks.py",
        "test_the_engine_is_a_fork_of_its_decoder",
    ),
    (
        "A few of vLLM's log lines get through",
        "plugin/reports.py",
        "system/staging/test_hooks.py",
        "test_the_lines_that_an_operator_needs_get_through",
    ),
    (
        "vLLM's parser reads the engine's flags",
        "engine/parser.py",
        "cli/test_vllm_args.py",
        "test_a_line_means_what_it_does_to_vllm",
    ),
    (
        "A CPU worker gives way to encoders",
        "plugin/cpu/worker.py",
        "system/end_to_end/test_families.py",
        "test_the_engine_watches_for_encoders_that_need_its_cores",
    ),
    (
        "The CPU platform",
        "plugin/entry_points.py",
        "decoder/plugin/cpu/test_platform.py",
        "test_they_act_only_when_asked_and_never_in_a_cpu_build",
    ),
    (
        "The CPU operators",
        "plugin/cpu/operators.py",
        "decoder/plugin/cpu/test_platform.py",
        "test_each_takes_the_parameters_of_what_it_replaces",
    ),
    (
        "An encoder builds vLLM's class with no language model",
        "../models/split/tower.py",
        "system/any_model/test_refusals.py",
        "test_an_encoder_reads_the_towers_tensors_and_no_others",
    ),
    (
        "vLLM's processor runs without an engine",
        "../models/split/processor.py",
        "system/any_model/test_images.py",
        "test_images_and_video_match_transformers",
    ),
    (
        "An encoder borrows vLLM's FlashAttention",
        "../models/native/layers/attention.py",
        "models/native/test_fused.py",
        "test_vllms_flash_attention_is_called_as_vllm_defines_it",
    ),
]


def test_each_hook_has_its_code_and_its_test():
    for _, code, file, test in HOOKS:
        assert (DECODER / code).exists()
        assert f"def {test}(" in (ROOT / "tests" / file).read_text()


def test_each_file_that_imports_from_vllm_is_listed():
    importing = {
        str(path.relative_to(DECODER))
        for path in DECODER.rglob("*.py")
        if re.search(r"from vllm\S+ ", path.read_text())
    }
    # The CPU operators have one entry for all, and the others use only vLLM's settings.
    operators = {code for code in importing if code.startswith("plugin/cpu/")}
    others = importing - (operators - {"plugin/cpu/worker.py"})
    assert others - {hook[1] for hook in HOOKS} == {"engine/arguments.py", "main.py"}
