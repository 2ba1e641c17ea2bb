"""Trains a patched model in two gloo processes, and compares with the stock model in one."""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import torch_metaltile as mt

from .models import assert_close, build, tokens, train_step


def ddp(model):
    mt.patch(model)
    return torch.nn.parallel.DistributedDataParallel(model)


def shard_then_patch(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    mt.patch(model)
    return model


def patch_then_shard(model):
    mt.patch(model)
    return shard_then_patch(model)


def work(rank, rendezvous):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2)
    for wrap in (ddp, shard_then_patch, patch_then_shard):
        models = []
        for _ in range(2):
            torch.manual_seed(0)
            models.append(build("qwen3"))
        stock, ours = models
        ids = tokens("cpu", 4)
        output = train_step(wrap(ours), ids.chunk(2)[rank])
        loss = output.loss.detach() / 2
        dist.all_reduce(loss)
        assert_close(loss, train_step(stock, ids).loss)
        for got, expected in zip(ours.parameters(), stock.parameters(), strict=True):
            whole = got.grad.full_tensor() if isinstance(got.grad, DTensor) else got.grad
            assert_close(whole, expected.grad, 1e-4)
        verdicts = mt.patch(ours).verdicts()
        assert output.logits is None and len(verdicts) == 5
        assert all(verdict.used for *_, verdict in verdicts)
        print(wrap.__name__, "matches", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    method = "spawn" if sys.platform == "darwin" else "fork"
    torch.multiprocessing.start_processes(work, (sys.argv[1],), nprocs=2, start_method=method)
