"""Trains a patched model in two gloo processes, and compares with the stock model in one."""

import functools
import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import torch_metaltile as mt
from torch_metaltile.patching.run.logits import Recipe

from ..models import assert_close, build, tokens


def ddp(model, **options):
    mt.patch(model)
    return torch.nn.parallel.DistributedDataParallel(model, **options)


def shard_then_patch(model, **options):
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, **options)
    mt.patch(model)
    return model


def patch_then_shard(model):
    mt.patch(model)
    return shard_then_patch(model)


def loss_of(output, from_logits):
    return output.loss + output.logits.square().mean() if from_logits else output.loss


def compare(wrap, rank, from_logits=False):
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(build("qwen3").train())
    stock, ours = models
    ids = tokens("cpu", 4)
    own, wrapped = ids.chunk(2)[rank], wrap(ours)
    with mock.patch.object(Recipe, "logits", autospec=True, side_effect=Recipe.logits) as product:
        loss = loss_of(wrapped(input_ids=own, labels=own), from_logits)
        loss.backward()
    assert product.call_count == from_logits
    loss = loss.detach() / 2
    dist.all_reduce(loss)
    expected_loss = loss_of(stock(input_ids=ids, labels=ids), from_logits)
    expected_loss.backward()
    assert_close(loss, expected_loss)
    for got, expected in zip(ours.parameters(), stock.parameters(), strict=True):
        whole = got.grad.full_tensor() if isinstance(got.grad, DTensor) else got.grad
        assert_close(whole, expected.grad, 1e-4)
    verdicts = [verdict for row in mt.patch(ours).rows() for verdict in row.verdicts.values()]
    assert len(verdicts) == 5 and all(verdict.used for verdict in verdicts)
    print("matches", flush=True)


def work(rank, rendezvous):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2)
    finding_unused = functools.partial(ddp, find_unused_parameters=True)
    for wrap in (ddp, finding_unused, shard_then_patch, patch_then_shard):
        compare(wrap, rank)
    for wrap in (finding_unused, patch_then_shard):
        compare(wrap, rank, from_logits=True)

    ids = tokens()
    output = shard_then_patch(build("qwen3").train(), reshard_after_forward=True)(ids, labels=ids)
    with pytest.raises(RuntimeError, match=r"resharded.*fused_loss=False"):
        output.logits.sum()
    print("matches", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    method = "spawn" if sys.platform == "darwin" else "fork"
    torch.multiprocessing.start_processes(work, (sys.argv[1],), nprocs=2, start_method=method)
