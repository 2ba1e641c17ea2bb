"""A sample of the sweep over transformers' models."""

import pytest
import transformers

from tools import sweep

from ..helpers import python

# A parallel block, latent attention, a state-space hybrid, other routers, no RoPE, and a scale by
# position. The slow tests share two cores.
SAMPLE = ["cohere2", "deepseek_v3", "jamba", "granitemoe", "gpt2", "ministral3"]


@pytest.mark.slow
def test_a_sample_is_right_and_is_as_the_page_says():
    lines = python("-m", "tools.sweep", *SAMPLE).stdout.splitlines()
    assert [line.split()[0] for line in lines] == SAMPLE
    page = sweep.PAGE.read_text(encoding="utf-8")
    for line in lines if f"transformers {transformers.__version__}," in page else ():
        assert line.partition(" ")[2] in page


def test_a_failure_is_one_row():
    outcomes = {"a": {"error": "the process ended with SIGSEGV"}, "b": {"left_out": True}}
    page = sweep.page_of(outcomes | {"c": {"fused": ["norms"], "replayed": True, "launches": 0.5}})
    assert "| `a` | FAILED: the process ended with SIGSEGV |" in page
    assert "| `c` | norms | yes | 0.50 |" in page and page.endswith("`b`.\n")
