"""`mt.elementwise` and `mt.kernel`."""

import functools
import math
import pickle
import re
import sys

import pytest
import torch
from torch.testing import assert_close

import torch_metaltile as mt
from torch_metaltile._build import codegen, nvrtc
from torch_metaltile._native import catalogue
from torch_metaltile.launches import all_launches
from torch_metaltile.replay.recorder import record
from torch_metaltile.testing import assert_matches

from ..helpers import ROOT, assert_same_bits, kernels_of, linux_only

BF16 = torch.bfloat16

blend = mt.elementwise("blend", "x y", "x > 0.5 ? x * y : exp(y)", {"x": "x > 0.5 ? y * dy : 0.0f"})

# Every kind of word, and every primitive.
mixed = mt.kernel(
    "mixed",
    """
    Sum sum = empty_sum();
    EACH_SLOT(s, team, P) add(sum, select(-1.0f, load(x, s) * load(w, s), columns(s) <= stop), s);
    total = row_sum(sum) * gain + load_one(z + 1);
    EACH_SLOT(s, team_over(K), P) {
      P v = 1.0f - load(z, s);
      v *= gain;  // × the gain
      store(y, s, -v + offset * C);
    }
    """,
    inputs="x[C], w[C], z[K], gain[], int stop[], offset",
    outputs="y[K], float total[]",
    backward="""
    Sum sum = empty_sum();
    EACH_SLOT(s, team, P) {
      const P taken = columns(s) <= stop;
      add(sum, dtotal * select(-1.0f, load(x, s) * load(w, s), taken), s);
      store(dx, s, taken * load(w, s) * dtotal * gain);
      store(dw, s, taken * load(x, s) * dtotal * gain);
    }
    EACH_SLOT(s, team_over(K), P) {
      add(sum, load(dy, s) * (load(z, s) - 1.0f), s);
      store(dz, s, load(dy, s) * gain + (columns(s) == 1.0f) * dtotal);
    }
    dgain = row_sum(sum);
    """,
)


def mixed_reference(x, w, z, gain, stop, offset):
    terms = (x * w).where(torch.arange(x.shape[-1]) <= stop[..., None], -1)
    total = terms.sum(-1) * gain + z[..., 1]
    y = (z - 1) * gain[..., None] + offset * x.shape[-1]
    return y.expand(*total.shape, -1), total


def mixed_arguments(device, width=37):
    shapes = [(2, 3, width), (width,), (3, 12), (2, 1)]
    return *(torch.randn(s).to(device) for s in shapes), torch.tensor([0, 20, 999]).to(device), 0.5


@functools.cache
def tutorial():
    """Runs the page's examples, and returns their names."""
    page = ROOT / "docs" / "kernels.md"
    names = {}
    exec("".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), names)
    return names


def relu2_mul_reference(x, u):
    return x.relu() ** 2 * u


LAYOUTS = {
    "plain": lambda x, u: (x, u),
    "halves": lambda x, u: torch.cat([x, u], -1).chunk(2, -1),
    "misaligned": lambda x, u: (x[:, 1:], u[:, :-1]),
    "transposed": lambda x, u: (x.T, u.T.contiguous()),
    "broadcast": lambda x, u: (x[:, None], u[:2, :1]),
    "negated": lambda x, u: (torch._neg_view(x), u),
    "0-dim": lambda x, u: (x[0, 0].abs(), u[0, 0]),
    "empty": lambda x, u: (x[:0], u[0]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_elementwise_op_takes_any_tensor(layout, device):
    x, u = LAYOUTS[layout](*torch.randn(2, 3, 9000).to(device, BF16))
    assert_matches(tutorial()["relu2_mul"], x, u, reference=relu2_mul_reference, gradients=True)


def test_mixed_dtypes_and_views_take_one_launch(device):
    x, y = torch.randn(3, 16).to(device, BF16), torch.randn(3, 32).to(device)[:, 16:]
    with all_launches() as launches:
        got = blend(x, y=y)
    assert len(launches) == 1 and launches[0].startswith("blend_")
    assert_close(got, torch.where(x > 0.5, x * y, y.exp()))


@pytest.mark.parametrize("width", [0, 1, 33, 1024, 8203])
def test_the_softmax_is_right_at_any_width(width, device):
    x = (torch.randn(5, width) * 10 - 200).to(device, BF16)
    assert_matches(tutorial()["softmax"], x, reference=lambda x: x.softmax(-1), gradients=True)


@pytest.mark.parametrize("width", [0, 37, 1024])
def test_every_kind_of_input_and_output(width, device):
    assert_matches(
        mixed, *mixed_arguments(device, width), reference=mixed_reference, gradients=True
    )


@pytest.mark.parametrize("used", [0, 1])
def test_only_one_result_is_used(used, device):
    ours, theirs = (lambda *a, f=f: f(*a)[used] for f in (mixed, mixed_reference))
    assert_matches(ours, *mixed_arguments(device), reference=theirs, gradients=True)


UNARY = """abs acos acosh asin asinh atan atanh ceil cos cosh erf exp exp2 expm1 floor
log log10 log1p log2 rsqrt sigmoid sign sin sinh sqrt tan tanh trunc"""
FUNCTIONS = {
    **{f"{name}(a)": lambda a, b, name=name: getattr(torch, name)(a) for name in UNARY.split()},
    "precise::fabs(a) + metal::rint(b)": lambda a, b: a.abs() + b.round(),
    "round(a)": lambda a, b: (a + a.sign() / 2).trunc(),
    "softplus(a)": lambda a, b: torch.nn.functional.softplus(a),
    "copysign(2, a)": lambda a, b: torch.full_like(a, 2).copysign(a),
    "max(a, b) + 3 * fmax(b, a)": lambda a, b: 4 * torch.fmax(a, b),
    "min(a, b) + 3 * fmin(b, a)": lambda a, b: 4 * torch.fmin(a, b),
    "pow(a, b)": torch.pow,
    "pow(a, 3) + pow(2, b)": lambda a, b: a**3 + 2**b,
    "step(a, b)": lambda a, b: 1 - (b < a).double(),
    "clamp(b, -1, 1e-1)": lambda a, b: b.clamp(-1, 0.1),
    "fma(a, b, .5) + mix(a, b, 0.25)": lambda a, b: a * b + 0.5 + a.lerp(b, 0.25),
    "fast::exp(b) + fast::divide(b, 2) + fast::tanh(b)": lambda a, b: b.exp() + b / 2 + b.tanh(),
    "(a > 0) * b - (abs(a) < b && b != 2) + float(a == 1) * float(b)": lambda a, b: (
        (a > 0) * b - ((a.abs() < b) & (b != 2)).double() + (a == 1) * b
    ),
    "2 * (a > 0) - !(a > 1)": lambda a, b: 2 * (a > 0) - (~(a > 1)).double(),
    "! (a < b) * 2 + !!(b) + (!(b > 1)) * 4": lambda a, b: (
        2 * ~(a < b) + (b != 0) + 4 * (b <= 1)
    ).double(),
    "M_PI_F * a + FLT_EPSILON": lambda a, b: math.pi * a + 2**-23,
    "select(a, 1.0f, a < b)": lambda a, b: a.where(~(a < b), 1),
}


def test_every_function(device):
    """One op holds them all, to be compiled once."""
    chain = "".join(f"which == {i}.0f ? {text} : " for i, text in enumerate(FUNCTIONS))
    op = mt.elementwise("every_function", "which a b", f"{chain}0.0f")
    a = torch.tensor([-2.5, -1, -0.7, 0, 0.5, 0.9, 1, 1.5, 7, torch.nan])[:, None]
    b = torch.tensor([-3, -0.5, 0, 1, 2, 4, 2.2])
    got = op(*(t.to(device) for t in (torch.arange(len(FUNCTIONS) * 1.0)[:, None, None], a, b)))
    for y, (text, function) in zip(got.cpu(), FUNCTIONS.items(), strict=True):
        exact = function(*torch.broadcast_tensors(a.double(), b.double()))
        assert_close(y.double(), exact, rtol=5e-6, atol=1e-6, equal_nan=True, msg=text)


def test_metals_constants(device):
    pi, info = math.pi, torch.finfo(torch.float32)
    numbers = {"E": math.e, "LOG2E": math.log2(math.e), "LOG10E": math.log10(math.e)}
    numbers |= {"LN2": math.log(2), "LN10": math.log(10), "SQRT2": 2**0.5, "SQRT1_2": 0.5**0.5}
    numbers |= {"PI": pi, "PI_2": pi / 2, "PI_4": pi / 4, "1_PI": 1 / pi, "2_PI": 2 / pi}
    constants = {f"M_{name}_F": value for name, value in numbers.items()}
    constants |= {"M_2_SQRTPI_F": 2 / pi**0.5, "HUGE_VALF": math.inf, "MAXFLOAT": info.max}
    constants |= {"FLT_MAX": info.max, "FLT_MIN": info.tiny, "FLT_EPSILON": info.eps}
    chain = "".join(f"which == {i}.0f ? {name} : " for i, name in enumerate(constants))
    op = mt.elementwise("constants", "which", f"{chain}0.0f")
    got = op(torch.arange(len(constants) * 1.0).to(device))
    assert_same_bits(got.cpu(), torch.tensor([*constants.values()]))


def test_the_page_lists_the_functions_that_exist():
    page = (ROOT / "docs" / "kernels.md").read_text().partition("| Kind | Functions |")[2]
    listed = " ".join(re.findall(r"^\| [\w ]+ \| `(.*?)`", page, re.MULTILINE)).split()
    header = (ROOT / "metal" / "lib" / "user.h").read_text()
    assert sorted(listed) == sorted(re.findall(r"^PRECISE\(\d, (\w+),", header, re.MULTILINE))


def test_out(device):
    x, y = torch.randn(2, 3, 8).to(device)
    expected = blend(x, y)
    compiled = torch.compile(blend, backend="aot_eager", fullgraph=True)
    for op in (blend, compiled):
        out = torch.zeros(8, 3).to(device).T
        assert op(x, y, out=out) is out
        assert_same_bits(out, expected)
    assert_same_bits(blend(x, y, out=torch._neg_view(out)).resolve_neg(), expected)
    with pytest.raises(RuntimeError, match=r"^blend: out must be one of the inputs or share no"):
        blend(x[:, 1:], y[:, 1:], out=x[:, :-1])
    with pytest.raises(RuntimeError, match="out= has no gradient"):
        blend(x.clone().requires_grad_(), y, out=out)
    assert_same_bits(blend(x, y, out=x), expected)


def test_opcheck(device):
    tests = ["test_schema", "test_faketensor", "test_aot_dispatch_dynamic"]
    tests += [] if device == "mps" else ["test_autograd_registration"]
    x, *rest = mixed_arguments(device)
    for op, arguments in ((blend, (x.requires_grad_(), rest[0])), (mixed, (x, *rest))):
        assert {*torch.library.opcheck(op.op, arguments, test_utils=tests).values()} == {"SUCCESS"}


def test_one_dynamic_graph_and_an_export(device):
    class Module(torch.nn.Module):
        def forward(self, x, w, *rest):
            return mixed(blend(x, w.detach()), w, *rest)

    compiled = torch.compile(Module(), backend="aot_eager", fullgraph=True, dynamic=True)
    for width, stance in ((37, "default"), (40, "fail_on_recompile")):
        x, *rest = mixed_arguments(device, width)
        x.requires_grad_()
        with torch.compiler.set_stance(stance):
            got, expected = (
                torch.autograd.grad(f(x, *rest)[1].sum(), x) for f in (compiled, Module())
            )
        assert_same_bits(*got, *expected)
    program = torch.export.export(Module(), (x, *rest))
    assert "metaltile_user.mixed_" in str(program.graph)
    assert_close(program.module()(x, *rest), Module()(x, *rest))


def test_a_replay_is_launches_alone(device):
    def both(x, w, z, gain, stop):
        return mixed(blend(x, w), w, z, gain, stop, 0.5)

    *examples, _ = mixed_arguments(device)
    replay = mt.capture(both, *examples)
    for _ in range(4):
        *tensors, _ = mixed_arguments(device)
        assert_close(replay(*tensors), both(*tensors), rtol=0, atol=0)
    assert record(lambda: both(*examples), examples)[0].other_ops() == []


def test_vmap(device):
    x, _, z, gain, stop, offset = mixed_arguments(device)
    for op, arguments, dims in (
        (blend, (x[0, 0], x.movedim(0, 2)), (None, 2)),
        (mixed, (x[0], x[:, 0], z, gain[:, 0], stop, offset), (None, 0, None, 0, None, None)),
    ):
        with mt.record_launches() as launches:
            got = torch.vmap(op, dims)(*arguments)
        assert sum(not launch.kernel.startswith("aten::") for launch in launches) == 1
        second = op(
            *(a if d is None else a.select(d, 1) for a, d in zip(arguments, dims, strict=True))
        )
        assert_close(torch.utils._pytree.tree_map(lambda y: y[1], got), second)


def test_only_what_the_gradient_names_is_kept_and_a_frozen_input_gets_no_buffer():
    x, u = torch.randn(2, 3, 8, dtype=BF16)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = tutorial()["softmax"](x.clone().requires_grad_())
    assert [t.data_ptr() for t in saved] == [y.data_ptr()]
    backward = getattr(torch.ops.metaltile_user, f"{tutorial()['relu2_mul'].op._opname}_backward")
    assert [g is None for g in backward(y.detach(), x, u, 0b10)] == [True, False]


def test_gradients_that_do_not_exist_raise():
    x = torch.ones(4, requires_grad=True)
    with pytest.raises(RuntimeError, match=r"^blend: y requires a gradient, but"):
        blend(x, x).sum().backward()
    with pytest.raises(RuntimeError, match=r"^plain: .* give the gradients where it is defined"):
        mt.elementwise("plain", "x", "x")(x)
    [first] = torch.autograd.grad(blend(x, torch.ones(4)).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match=r"blend_.* is not implemented"):
        first.sum().backward()
    with pytest.raises(RuntimeError, match=r"^blend_\w+: torch.func cannot"):
        torch.func.grad(lambda x: blend(x, x).sum())(x)


def test_a_name_that_is_defined_again_has_the_new_code():
    x, ops = torch.ones(3), {}
    compiled = torch.compile(lambda x: ops["last"](x), backend="aot_eager", fullgraph=True)
    for factor in (2.0, 3.0, 2.0):
        ops["last"] = ops[factor] = mt.elementwise("again", "x", f"{factor} * x")
        assert ops["last"](x).tolist() == compiled(x).tolist() == [factor] * 3
    assert ops[3.0](x).tolist() == [3] * 3


def test_an_op_pickles_by_its_name():
    assert pickle.loads(pickle.dumps(blend)) is blend


def test_a_compilers_error_names_the_users_line(device, capfd):
    line = sys._getframe().f_lineno
    broken = mt.kernel(
        "broken",
        """\
        /* two
           lines */
        EACH_SLOT(s, team, P) store(y, s, misspelt(load(x, s)));
        """,
        "x[C]",
        "y[C]",
    )
    with pytest.raises(RuntimeError) as error:
        broken(torch.ones(2, 4).to(device))
    # The simulator's compiler prints its errors.
    message = str(error.value) + capfd.readouterr().err
    assert re.search(rf"test_kernels\.py[:(]{line + 6}\b.*misspelt", message)


@pytest.mark.parametrize("first", ["Sum sum = empty_sum()", "float k = 2", "if (C) add(a, (b), s)"])
def test_a_missing_semicolon_before_a_loop_is_named(first):
    source = f"\n{first}\nEACH_SLOT(s, team, P) store(y, s, load(x, s));"
    with pytest.raises(ValueError) as error:
        mt.kernel("t", source, "x[C]", "y[C]")
    assert str(error.value) == f"t: source lacks a ';' after {first!r} (<source>:2)"


@pytest.mark.parametrize(
    "first", ["", "if (max(C, 1) > 0)", "if (C) {} else", "for (;;)", "#define TWO 2\n", "/* a */"]
)
def test_what_may_precede_a_loop_needs_no_semicolon(first):
    mt.kernel("t", f"{first} EACH_SLOT(s, team, P) store(y, s, load(x, s));", "x[C]", "y[C]")


@pytest.mark.parametrize(
    "arguments, message",
    [
        (("a b", "x", "x"), "the name must be an identifier"),
        (("a(Tensor x)", "x", "x"), "the name must be an identifier"),
        (("a\n", "x", "x"), "the name must be an identifier"),
        (("a", "x;", "x"), "^a: each name must be an identifier"),
        (("a", "", "1.0f"), "^a: inputs must be"),
        (("a", "x x", "x"), "'x' stands for two things"),
        (("a", "dy", "dy"), "'dy' stands for two things"),
        (("a", "half", "half"), "'half' is reserved"),
        (("a", "x", "x; x"), r"value must be one expression, but has ';' \("),
        (("a", "x", "x) + (x"), r"value lacks a '\('"),
        (("a", "x", " "), "value must be one expression"),
        (("a", "x", "x × x"), "must be ASCII"),
        (("a", "x", "x", {"u": "dy"}), "'u', which is not one of the inputs"),
        (("a", " ".join(f"x{i}" for i in range(30)), "x0"), "at most 30 tensors"),
    ],
)
def test_a_bad_elementwise_definition_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        mt.elementwise(*arguments)


@pytest.mark.parametrize(
    "arguments, message",
    [
        (("", "x", "y[C]"), "needs an input with a width"),
        (("", "x[C]", "y[K]"), "no input has the width K"),
        (("", "x[C]", "y"), "outputs cannot hold 'y'"),
        (("", "x[C", "y[C]"), "inputs cannot be read"),
        (("", "x[C + 1]", "y[C]"), "must be an identifier"),
        (("", "x[C] dx[C]", "y[C]", "dx"), "'dx' stands for two things"),
        (("", "x[C]", "y[C]", "// dx"), "backward must write a gradient"),
        (("}", "x[C]", "y[C]"), "source lacks a '{'"),
        (('#include "team.h"', "x[C]", "y[C]"), "cannot include a file"),
    ],
)
def test_a_bad_kernel_definition_is_refused(arguments, message):
    with pytest.raises(ValueError, match=f"^a: .*{message}"):
        mt.kernel("a", *arguments)


@pytest.mark.parametrize(
    "position, change, message",
    [
        (0, torch.Tensor.double, "x must be float32"),
        (0, lambda x: None, "x must be a tensor"),
        (0, torch.sum, r"x must be \[..., width\]"),
        (1, lambda w: w[1:], r"w must have shape \[37\]"),
        (1, lambda w: w.to("meta"), "w must be on the device of x"),
        (2, lambda z: z[1:], "z must broadcast"),
        (4, torch.Tensor.float, "stop must be int32"),
    ],
)
def test_a_bad_call_raises_before_any_launch(position, change, message):
    arguments = list(mixed_arguments("cpu"))
    arguments[position] = change(arguments[position])

    def call():
        with pytest.raises(RuntimeError, match=f"^mixed: {message}"):
            mixed(*arguments)

    assert kernels_of(call) == []


@linux_only
@pytest.mark.slow
def test_what_is_written_around_the_code_suits_metal_and_cuda():
    from ..msl_check import check

    chain = "".join(f"a == {i}.0f ? {text} : " for i, text in enumerate(FUNCTIONS))
    functions = mt.elementwise("all_functions", "a b", f"{chain}0.0f", {"a": "dy", "b": "a * dy"})
    softmax, rows = tutorial()["softmax"].op._opname, ["bfloat", "float", "half", "float"]
    for name, types in {
        functions.op._opname: ["half", "float", "float"],
        f"{functions.op._opname}_backward": ["bfloat"] * 4,
        mixed.op._opname: [*rows, "int64_t", "float", "float"],
        softmax: ["half"] * 2,
    }.items():
        variant = catalogue.variant(name, tuple(types))
        for aligned in (True, False):
            assert check(codegen.mps_text(variant.source, [variant], aligned), name) == []
        assert nvrtc.compiled([variant], True, 90).startswith(b"\x7fELF")
