"""Qwen's linear attention, against its recurrence written out token by token."""

from types import SimpleNamespace

import torch
from torch.nn import functional

from chiasm.decoder.plugin.cpu import gated_delta

KEY_HEADS, HEADS, KEY, VALUE, TAPS = 2, 4, 6, 5, 4
CHANNELS = 2 * KEY_HEADS * KEY + HEADS * VALUE


def plain(layer, inputs, a, b):
    padded, outputs = functional.pad(inputs.double(), (0, 0, TAPS - 1, 0)), []
    states = torch.zeros(HEADS, VALUE, KEY).double()
    for t in range(len(inputs)):
        mixed = functional.silu((padded[t : t + TAPS].T * layer.conv1d.weight[:, 0]).sum(1))
        queries, keys, values = mixed.split([KEY_HEADS * KEY, KEY_HEADS * KEY, HEADS * VALUE])
        for head, state in enumerate(states):
            q, k = (x.view(KEY_HEADS, KEY)[head // (HEADS // KEY_HEADS)] for x in (queries, keys))
            q, k = q / q.norm() / KEY**0.5, k / k.norm()
            rate = layer.A_log[head].exp() * functional.softplus(a[t, head] + layer.dt_bias[head])
            state *= torch.exp(-rate)
            state += torch.outer(
                b[t, head].sigmoid() * (values.view(HEADS, -1)[head] - state @ k), k
            )
            outputs.append(state @ q)
    return torch.stack(outputs).view(-1, HEADS, VALUE)


def test_a_sequence_goes_on_from_its_own_state_or_from_a_saved_one(monkeypatch):
    torch.manual_seed(0)
    recent = torch.full((4, CHANNELS, TAPS - 1), torch.nan)
    layer = SimpleNamespace(
        prefix="layer",
        kv_cache=(recent, torch.full((4, HEADS, VALUE, KEY), torch.nan)),
        conv1d=SimpleNamespace(weight=torch.randn(CHANNELS, 1, TAPS)),
        conv_kernel_size=TAPS,
        num_k_heads=KEY_HEADS,
        num_v_heads=HEADS,
        head_k_dim=KEY,
        A_log=torch.randn(HEADS) - 2,
        dt_bias=torch.randn(HEADS),
    )
    inputs, a, b = torch.randn(12, CHANNELS), torch.randn(12, HEADS), torch.randn(12, HEADS)
    expected = plain(layer, inputs, a, b)
    monkeypatch.setattr(gated_delta, "is_conv_state_dim_first", lambda: True)

    def step(*sequences, checkpoint=None):
        """Each is a slot and its tokens. All are parts of the one sequence."""
        tokens = [t for _, part in sequences for t in part]
        num_decodes = sum(len(part) == 1 for _, part in sequences)
        batch = SimpleNamespace(
            num_actual_tokens=len(tokens),
            num_decodes=num_decodes,
            num_prefills=len(sequences) - num_decodes,
            non_spec_query_start_loc=torch.tensor([0, *(len(p) for _, p in sequences)]).cumsum(0),
            non_spec_state_indices_tensor=torch.tensor([slot for slot, _ in sequences]),
            has_initial_state=[part[0] > 0 for _, part in sequences],
            checkpoint=checkpoint,
        )
        context = SimpleNamespace(
            attn_metadata={"layer": batch}, no_compile_layers={"layer": layer}
        )
        monkeypatch.setattr(gated_delta, "get_forward_context", lambda: context)
        out = torch.empty(len(tokens), HEADS, VALUE)
        gated_delta.core(inputs[tokens], b[tokens], a[tokens], out, "layer")
        torch.testing.assert_close(out.double(), expected[tokens], atol=1e-4, rtol=0)

    step((1, range(9)), checkpoint=SimpleNamespace(offsets=[5], state_indices=[3]))
    step((1, [9]), (3, range(5, 11)), (2, range(2)))
    step((3, [11]), (1, range(10, 12)))
