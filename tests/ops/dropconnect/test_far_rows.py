"""The last thread block of CUDA grids whose masks lie past Philox block 2^32, on the stand-in."""

import pytest
import torch

import dropout_ext.functional as DF

from .oracle import KEY, kept

ROWS, COLUMNS, OUTPUTS = 2**14 + 4, 1023, 2**11  # 128 blocks for each row and output
THREADS, ROWS_A_THREAD = 128, 4


@pytest.mark.parametrize("backend", ["cuda"])
def test_the_last_rows(device, skip_blocks):
    x, grad_out = torch.empty(ROWS, COLUMNS, device=device), torch.empty(ROWS, OUTPUTS, device=device)
    weight = torch.randn(OUTPUTS, COLUMNS, device=device)
    x[-1], grad_out[-1] = torch.randn(COLUMNS), torch.randn(OUTPUTS)
    masked = 2 * weight * kept(KEY, 0.5, OUTPUTS, 1024, first=(ROWS - 1) * OUTPUTS * 1024)[:, :COLUMNS].to(device)

    skip_blocks(ROWS // ROWS_A_THREAD * OUTPUTS // THREADS - 1)
    out = DF.dropconnect_linear(x.requires_grad_(), weight, key=KEY)
    torch.testing.assert_close(out[-1, -THREADS:], masked[-THREADS:] @ x[-1], rtol=0, atol=1e-3)
    skip_blocks(ROWS // ROWS_A_THREAD - 1)
    torch.testing.assert_close(torch.autograd.grad(out, x, grad_out)[0][-1], grad_out[-1] @ masked, rtol=0, atol=1e-3)
