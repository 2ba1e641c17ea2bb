"""Runs the code of docs/other-devices.md, in a new process: a device cannot be unregistered."""

import re

from ..helpers import ROOT, python

PAGE = (ROOT / "docs" / "other-devices.md").read_text(encoding="utf-8")

SCRIPT = """
import torch
import torch_metaltile as mt
from tests.ops.toy_device import to_npu

def refusal(call):
    try:
        call()
    except NotImplementedError as error:
        return str(error)
    raise AssertionError("it ran")

values = [torch.randn(3, 5, requires_grad=True) for _ in range(2)]
incoming = torch.randn(3, 5)
expected = mt.silu_mul(*values)
expected_gradients = torch.autograd.grad(expected, values, incoming)
gate, up = (to_npu(t).requires_grad_() for t in values)

def gradients(*leaves):
    return torch.autograd.grad(mt.silu_mul(gate, up), leaves, to_npu(incoming))

print(refusal(lambda: mt.silu_mul(gate, up)))

{}
assert mt.silu_mul(gate, up).device.type == "npu"
torch.testing.assert_close(mt.silu_mul(gate, up).held, expected)
print(refusal(lambda: gradients(gate, up)))

{}
torch.testing.assert_close([g.held for g in gradients(gate, up)], list(expected_gradients))
up.requires_grad_(False)
torch.testing.assert_close(gradients(gate)[0].held, expected_gradients[0])

{}
out = to_npu(torch.zeros(3, 5))
with torch.no_grad():
    assert mt.silu_mul(gate, up, out=out) is out
torch.testing.assert_close(out.held, expected)

print(refusal(lambda: mt.sigmoid_mul(gate, up)))
with mt.record_launches() as launches:
    assert torch.equal(mt.silu_mul(*values), expected)
assert len(launches) == 1
"""


def test_the_page_gives_a_device_an_op_its_gradient_and_its_out_overload():
    forward, backward, out = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    printed = python("-c", SCRIPT.format(forward, backward, out)).stdout
    no_op, no_helper, other_op = printed.splitlines()
    assert f"```text\n{no_op}\n```" in PAGE
    assert no_helper.startswith("metaltile::gated_backward runs on")
    assert other_op.startswith("metaltile::sigmoid_mul runs on")
