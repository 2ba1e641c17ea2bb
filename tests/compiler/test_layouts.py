"""A fused projection is cut before it is permuted, which leaves the same views."""

import torch

from torch_metaltile.launches import all_launches


def test_the_gradient_of_a_fused_projection_is_not_copied():
    def heads(x):
        return x.view(2, 5, 3, 4, 6).permute(2, 0, -2, 1, 4).unbind(0)

    def outcome(function):
        x = torch.randn(2, 5, 72, generator=torch.Generator().manual_seed(0), requires_grad=True)
        parts = function(x)
        with all_launches() as launches:
            [gradient] = torch.autograd.grad(parts, x, [part.detach().cos() for part in parts])
        return [*parts, gradient], launches.count("aten::clone")

    (got, copies), (expected, theirs) = map(
        outcome, (torch.compile(heads, backend="metaltile"), heads)
    )
    torch.testing.assert_close(got, expected, rtol=0, atol=0, check_stride=True)
    assert (copies, theirs) == (0, 1)
