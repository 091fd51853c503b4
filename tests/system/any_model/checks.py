from tests.support.any_model import TOLERANCE, ask_together, assert_matches, distance, item, prompts

ENCODED = "chiasm_encoded_units_total"
# Prompts are read in steps that end inside their items.
IN_CHUNKS = {"max_model_len": 4096, "engine_args": "--long-prefill-token-threshold 40"}


def assert_every_kind_matches(stack, model):
    """Alone and several in a prompt, in one batch, and then from the prefix cache."""
    cases = prompts(model.kinds)
    cold, warm = (ask_together(stack, cases) for _ in range(2))
    for case, parts in cases.items():
        assert_matches(cold[case], model.reference, parts)
        assert_matches(warm[case], model.reference, parts)
        assert warm[case].usage.prompt_tokens_details.cached_tokens
    for kind in model.kinds:
        other = [item(kind, 2), *cases[kind][1:]]  # of the same size
        assert TOLERANCE < distance(cold[kind], model.reference, other) < float("inf")
