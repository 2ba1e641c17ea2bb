import threading
import weakref

import pytest
import torch
import torch.nn.functional as F

import torch_metaltile as mt
from torch_metaltile.launches import all_launches
from torch_metaltile.replay import record

from ..helpers import python_calls


def block(device):
    norm, up, down = (torch.randn(s).to(device) / 4 for s in [(64,), (96, 64), (64, 96)])

    def ours(x):
        for _ in range(6):
            x = mt.linear(mt.gated_linear(x, up, up, norm), down, None, x)
        return x

    def mixed(x):
        h = mt.rms_norm(x[:, torch.arange(63, -1, -1, device=device)], norm).tanh()
        y = F.linear(h, up).chunk(2, -1)
        # A transposed operand is copied by torch, inside our op.
        z = mt.silu_mul(y[0].T.contiguous().T, y[1])
        z[0] += 1
        return {"z": z, "pair": (z.sum(), 3), "view": y[1][:1], "input": x}

    return {"ours": ours, "mixed": mixed}


@pytest.mark.parametrize("kind", ["ours", "mixed"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_replays_give_the_functions_results_and_stay_valid(device, kind, mode):
    fn, inputs = block(device)[kind], torch.randn(5, 3, 64).to(device)
    with mode():
        replay = mt.capture(fn, inputs[0])
        results = [replay(x) for x in inputs[:3]]
    results += [replay(x) for x in inputs[3:]]
    torch.testing.assert_close(results, [fn(x) for x in inputs], rtol=0, atol=0)


def test_a_replay_runs_no_python_of_the_function(device):
    x, calls = torch.randn(1, 64).to(device), []
    ours = block(device)["ours"]
    replay = mt.capture(lambda x: calls.append(1) or ours(ours(x)), x)
    for _ in range(3):
        replay(x)
    with mt.record_launches() as launches:
        assert python_calls(lambda: replay(x)) < 50
    assert len(calls) == 1 and len(launches) == 24


def test_weights_are_read_anew_and_writes_are_replayed(device):
    weight, total = torch.ones(4).to(device), torch.zeros(4).to(device)

    def fn(x):
        counter = torch.tensor([1.0, 2.0, 3.0, 4.0], device=device)
        before = counter * 2
        counter += x
        total.add_(weight)
        x.mul_(2)
        return before + counter

    example = torch.ones(4).to(device)
    replay = mt.capture(fn, example)
    assert example.tolist() == total.tolist() == [1] * 4
    for i in range(1, 5):
        weight.fill_(i)
        x = torch.full((4,), float(i)).to(device)
        assert replay(x).tolist() == [3 + i, 6 + i, 9 + i, 12 + i]
        assert x.tolist() == [2 * i] * 4
    assert total.tolist() == [11] * 4


def test_a_written_argument_may_not_overlap_another():
    replay, x = mt.capture(lambda a, b: a.add_(1) + b, *torch.zeros(2, 3)), torch.zeros(2, 3)
    assert replay(*x).tolist() == [1, 1, 1]
    with pytest.raises(RuntimeError, match="writes to argument 0, which overlaps argument 1"):
        replay(x[0], x[0])


def test_a_tensor_that_is_replaced_is_an_error_and_never_stale():
    layer, x = torch.nn.Linear(3, 3), torch.ones(3)
    replay = mt.capture(lambda x: layer(x.data) + layer.bias.data, x)
    assert torch.equal(replay(x), layer(x) + layer.bias)
    layer.weight.data = layer.weight.data * 2
    with pytest.raises(RuntimeError, match="a parameter has moved"):
        replay(x)
    state = [torch.zeros(3)]

    def accumulate(x):
        state[0] = state[0] + x
        return state[0]

    with pytest.raises(RuntimeError, match="replaces a tensor that it reads"):
        mt.capture(accumulate, x)


def test_randomness_is_drawn_anew_and_a_seed_repeats_it(device):
    def draw(logits):
        return mt.sample(logits, torch.empty_like(logits).exponential_())

    logits = torch.zeros(1, 1000).to(device)
    replay, runs = mt.capture(draw, logits), []
    for fn in replay, replay, draw:
        torch.manual_seed(1)
        runs.append([int(fn(logits)) for _ in range(64)])
    assert runs[0] == runs[1] == runs[2] and len(set(runs[0])) > 50


def swallowing(x):
    try:
        return x * x.sum().item()
    except RuntimeError:
        return x


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("fn", "named"),
    [
        (lambda x: x * x[0].item(), "_local_scalar_dense"),
        (lambda x: x if x.sum() > 0 else -x, "_local_scalar_dense"),
        (lambda x: x[: x.argmax()], "_local_scalar_dense"),
        (swallowing, "_local_scalar_dense"),
        (lambda x: x * torch.equal(x, -x), "equal"),
        (lambda x: x * x.tolist()[0], "tolist"),
        (lambda x: torch.from_numpy(x.cpu().numpy() + 1), "numpy|_to_copy"),
        (lambda x: torch.tensor([x[0], x[1]]), "tensor"),
        (lambda x: x[x > 0], "index"),
        (lambda x: x.nonzero(), "nonzero"),
        (lambda x: torch.where(x > 0), "nonzero"),
        (lambda x: x.unique(), "unique"),
        (lambda x: torch.empty_like(x) + 1, "no op has written"),
        (lambda x: [x, object()], "returns a object"),
    ],
)
def test_what_a_replay_could_not_repeat_is_refused_by_name(device, mode, fn, named):
    x = torch.randn(4).to(device)
    with mode(), pytest.raises(RuntimeError, match=named):
        mt.capture(fn, x)
    assert torch.equal(mt.capture(torch.neg, x)(x), -x)


def test_constants_may_be_read_and_are_computed_once(device):
    def fn(x):
        steps = torch.arange(4, device=device) * 2
        x.exp()  # nothing depends on it
        return x * int(steps.sum()) + steps

    x = torch.ones(4).to(device)
    replay = mt.capture(fn, x)
    with all_launches() as launches:
        y = replay(x)
    assert y.tolist() == [12, 14, 16, 18]
    assert not any("arange" in name or "exp" in name for name in launches)


def test_autocast_is_as_it_was_recorded_and_keeps_no_stale_cast(device):
    layer, x = torch.nn.Linear(8, 8).to(device), torch.randn(2, 8).to(device)
    with torch.autocast(device, torch.bfloat16):
        layer(x)
        replay = mt.capture(layer, x)
    with torch.no_grad():
        layer.weight.mul_(2)
    with torch.autocast(device, torch.bfloat16):
        expected = layer(x)
    with torch.autocast(device, torch.float16):
        assert all(torch.equal(replay(x), expected) for _ in range(3))


def test_a_replay_inside_a_recording_is_recorded(device):
    ours, x = block(device)["ours"], torch.randn(2, 1, 64).to(device)
    inner = mt.capture(ours, x[0])
    for _ in range(3):
        inner(x[0])
    outer = mt.capture(lambda x: inner(inner(x)), x[0])
    assert all(torch.equal(outer(x[1]), ours(ours(x[1]))) for _ in range(3))
    assert all(torch.equal(inner(x[1]), ours(x[1])) for _ in range(3))


def test_an_op_that_waits_for_the_device_inside_is_replayed(device):
    def fn(x):
        y = x.clone()
        y[x > 0] = x[:1].abs()
        return y

    inputs = torch.randn(4, 9).to(device)
    replay = mt.capture(fn, inputs[0])
    assert all(torch.equal(replay(x), fn(x)) for x in inputs)
    assert torch.rand(2, device=device).isfinite().all()


def test_other_arguments_than_the_examples_are_refused(device):
    x = torch.ones(2, 3).to(device)
    replay = mt.capture(torch.neg, x)
    for wrong in x[:1], x.half():
        with pytest.raises(RuntimeError, match=r"argument 0 was recorded with shape \[2, 3\]"):
            replay(wrong)
    with pytest.raises(TypeError, match="recorded with 1 tensors, but given 2"):
        replay(x, x)
    with pytest.raises(TypeError, match="example 0 must be a tensor, but is int"):
        mt.capture(torch.neg, 3)
    assert torch.equal(replay(x.T.contiguous().T), -x)


def test_a_kernels_error_is_raised_by_a_replay(device):
    logits, target = torch.randn(2, 8).to(device), torch.tensor([1, 2]).to(device)
    replay = mt.capture(mt.cross_entropy, logits, target)
    for _ in range(3):
        replay(logits, target)
    with pytest.raises(RuntimeError, match="99"):
        replay(logits, target + 97 * (target == 2)).cpu()
        replay(logits, target)


def test_threads_record_and_replay_side_by_side(device):
    ours, inputs = block(device)["ours"], torch.randn(2, 1, 64).to(device)
    shared, right = mt.capture(ours, inputs[0]), []
    expected = [ours(x) for x in inputs]

    def work(i):
        own = mt.capture(lambda x: ours(x) + 0, inputs[i])
        right.extend(torch.equal(f(inputs[i]), expected[i]) for f in [own, shared] * 4)

    threads = [threading.Thread(target=work, args=(i,)) for i in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert right == [True] * 16


def test_a_paused_tape_keeps_no_weight_alive(device):
    weights, x = [torch.randn(8, 8).to(device)], torch.randn(1, 8).to(device)
    tape, _ = record(lambda: [mt.linear(x, weights[0]).tanh()], [x])
    expected = mt.linear(x, weights[0]).tanh()
    for _ in range(2):
        tape.pause()
        assert tape.wake()
        tape.bind([x])
        assert all(torch.equal(tape.replay()[0], expected) for _ in range(3))
    tape.pause()
    storage = weakref.ref(weights.pop().untyped_storage())
    assert storage() is None and not tape.wake()


def test_temporaries_live_without_torchs_caching_allocator(device):
    """A CUDA graph would go on writing to those of torch's ops after they are freed."""
    if device != "cuda":
        pytest.skip("only CUDA has graphs, and an allocator to switch off")

    def step(x):
        return mt.silu_mul(x.T, (x * 2).T.cumsum(0))

    x = torch.randn(64, 64, device=device)
    for caching in True, False:
        torch.cuda.caching_allocator_enable(caching)
        try:
            tape, _ = record(lambda: [step(x)], [x])
            for _ in range(4):
                assert torch.equal(tape.replay()[0], step(x))
            assert tape._native.wants_graph() != caching
        finally:
            torch.cuda.caching_allocator_enable(True)
