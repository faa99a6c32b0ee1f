"""The forward values of the CUDA operators that the CPU lacks, or refuses as they are called."""

import torch


def _lstm_cell(inputs, hidden, cell, input_bias=None, hidden_bias=None):
    gates = inputs + hidden + (0 if input_bias is None else input_bias + hidden_bias)
    enter, forget, candidate, leave = gates.chunk(4, 1)
    enter, forget, candidate, leave = enter.sigmoid(), forget.sigmoid(), candidate.tanh(), leave.sigmoid()
    cell = forget * cell + enter * candidate
    return leave * cell.tanh(), cell, torch.cat([enter, forget, candidate, leave], 1)


def _gru_cell(inputs, hidden, state, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        inputs, hidden = inputs + input_bias, hidden + hidden_bias
    inputs, hidden = inputs.chunk(3, 1), hidden.chunk(3, 1)
    reset, update = (inputs[0] + hidden[0]).sigmoid(), (inputs[1] + hidden[1]).sigmoid()
    new = (inputs[2] + reset * hidden[2]).tanh()
    return new + update * (state - new), torch.cat([reset, update, new, state, hidden[2]], 1)


def _attention(query, key, value, bias, p, causal, scale):
    group, bias = query.shape[1] // key.shape[1], bias if bias is None else bias.float()
    query, key, value = query.float(), *(x.float().repeat_interleave(group, 1) for x in (key, value))
    weights = torch.ops.aten._scaled_dot_product_attention_math(query, key, value, bias, 0.0, causal, scale=scale)[1]
    return (torch.native_dropout(weights, p, True)[0] if p else weights) @ value


def _efficient_attention(query, key, value, bias, _, p=0.0, causal=False, scale=None):
    return _attention(query, key, value, bias, p, causal, scale)


def _flash_attention(query, key, value, p=0.0, causal=False, _=False, scale=None):
    return _attention(query, key, value, None, p, causal, scale)


ON_CPU = {
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_gru_cell": _gru_cell,
    "_scaled_dot_product_efficient_attention": _efficient_attention,
    "_scaled_dot_product_flash_attention": _flash_attention,
    "_softmax": lambda x, dim, widens: torch._softmax(x.float() if widens else x, dim, False),
    "_log_softmax": lambda x, dim, widens: torch._log_softmax(x.float() if widens else x, dim, False),
    "_conv_depthwise2d": lambda x, weight, _, *options: torch.conv2d(x, weight, *options, x.shape[1]),
}
