"""The loader and the validator, on planted mistakes."""

import codecs
import dataclasses
import re
import sys

import pytest

from torch_metaltile.manifest import model
from torch_metaltile.manifest.__main__ import main
from torch_metaltile.manifest.expressions import Expression
from torch_metaltile.manifest.loader import ManifestError, entries, load, select
from torch_metaltile.manifest.validate import mistakes

from ..helpers import ENTRIES, ROOT

UNWRITTEN = {"name", "family", "file"}  # fields that the loader fills in
GOOD = """\
# A comment with µ in it.
rms_norm:
  dims:
    N: {edges: [1, 3], cap: 3}
    H: {edges: widths}
  inputs:
    x: {shape: [N, H], dtype: T}
    weight: {shape: [H], dtype: W, optional: true}
  params:
    eps: {default: 1e-6}
    weight_offset: {default: 0.0}
    rounding: {default: once, choices: [once, gemma, llama]}
    out_dtype: {default: null}
  outputs:
    y: {shape: [N, H], dtype: out_dtype or T}
  rules:
    - {holds: eps >= 0, broken_by: {eps: -1.0}}
  reference: rms_norm_reference
  tolerance: {kind: rounded}
  bytes: x + weight + y
  flops: 4 * N * H
  workloads:
    - {label: small, dims: {N: 64, H: 8}, dtypes: [float16], present: [weight]}
"""


@pytest.fixture
def loaded(tmp_path):
    def write_and_load(content, name="norm.yaml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load(tmp_path)

    return write_and_load


@pytest.fixture
def validator(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["manifest", *map(str, arguments)])
        return main(), "".join(capsys.readouterr())

    return run


def planted(old, new):
    assert GOOD.count(old) == 1
    return GOOD.replace(old, new)


def of_the_file(manifest, level):
    return [line for line in mistakes(manifest, level) if not line.startswith("spec: ")]


@pytest.mark.parametrize("level", ["signature", "bench"])
def test_the_sample_is_valid(loaded, level):
    assert of_the_file(loaded(GOOD), level) == []


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("tolerance:", "tolerence:", "tolerence: unknown 'tolerence'; did you mean 'tolerance'?"),
        ("  flops: 4 * N * H\n", "", "flops: is missing"),
        ("kind: rounded", "kind: close", "tolerance.kind: unknown 'close'"),
        ("cap: 3", "cap: three", "dims.N.cap: must be a whole number"),
        ("cap: 3", "cap: true", "dims.N.cap: must be a whole number"),
        ("edges: [1, 3]", "edges: []", "dims.N.edges: must give sizes"),
        ("shape: [H]", "shape: [D]", "inputs.weight.shape: unknown 'D'"),
        ("dtype: W", "dtype: W, dtypes: [float8]", "inputs.weight.dtypes: unknown 'float8'"),
        ("dtype: W", "dtype: W, dtypes: []", "inputs.weight.dtypes: must not be empty"),
        ("dtype: W", "dtype: W, values: [1]", "inputs.weight.values: must be [low, high]"),
        ("dtype: W", "dtype: W, order: [1]", "inputs.weight.order: must name each axis"),
        ("4 * N * H", "4 * N *", "flops: '4 * N *' is not an expression"),
        ("4 * N * H", "max", "flops: unknown 'max'"),
        ("{eps: -1.0}", "{esp: -1.0}", "rules[0].broken_by: unknown 'esp'"),
        ("N: 64, H: 8", "N: 64", "workloads[0].dims.H: is missing"),
        ("N: 64", "N: -64", "workloads[0].dims: must not be negative"),
        ("[float16]", "[half]", "workloads[0].dtypes: unknown 'half'"),
        ("[float16]", "[{}]", "workloads[0].dtypes: must not be empty"),
        ("[float16]", "[float16, float16]", "workloads: two cases have the id rms_norm/small/"),
        ("present: [weight]", "present: [x]", "workloads[0].present: unknown 'x'"),
        ("label: small", "label: a/b", "workloads[0].label: may hold only"),
        ("  rules:", "  like: nothing\n  rules:", "like: unknown 'nothing'"),
        ("  rules:", "  family: other\n  rules:", "family: comes from the file"),
    ],
)
def test_schema_level(loaded, old, new, message):
    with pytest.raises(ManifestError, match="^" + re.escape(f"norm.yaml: rms_norm: {message}")):
        loaded(planted(old, new))


@pytest.mark.parametrize(
    ("level", "old", "new", "message"),
    [
        ("signature", "default: 1e-6", "default: 1e-5", "params.eps.default: the wrapper's"),
        ("signature", "    weight_offset: {default: 0.0}\n", "", "inputs: declares"),
        ("signature", "y: {shape: [N, H]", "y: {shape: [H, N]", "outputs.y.shape: the real"),
        ("signature", "out_dtype or T", "float32", "outputs.y.dtype: the fake"),
        ("signature", "rms_norm_reference", "absent", "reference: "),
        ("signature", "rms_norm_reference", "math.sqrt", "reference: math.sqrt is neither"),
        ("signature", "eps: -1.0", "eps: 1.0", "rules[0].broken_by: does not break"),
        ("signature", "eps >= 0, broken_by: {eps: -1.0}", "H > 2, broken_by: {H: 2}", "rules[0]: "),
        ("bench", "eps >= 0", "N < 10", "workloads: rms_norm/small/float16 breaks a rule"),
        ("bench", "[float16]", "[float16], params: {rounding: up}", "workloads: cannot be called"),
        ("bench", "x + weight + y", "x - y", "bytes: is not positive"),
        ("bench", "4 * N * H", "-N", "flops: is negative"),
    ],
)
def test_levels_that_call_the_op(loaded, level, old, new, message):
    found = of_the_file(loaded(planted(old, new)), level)
    assert any(line.startswith(f"norm.yaml: rms_norm: {message}") for line in found), found


def test_an_op_needs_an_entry_and_an_entry_an_op(loaded):
    found = mistakes(loaded(GOOD + "imagined: {like: rms_norm}\n"), "signature")
    assert "norm.yaml: imagined: name: there is no such op" in found
    assert "spec: exp: this op has no entry" in found
    assert "spec: rms_norm: this op has no entry" not in found


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_byte_order_marks_and_line_endings_load_alike(loaded, encoding, newline):
    saved = ("\ufeff" + GOOD.replace("\n", newline)).encode(encoding)
    assert repr(loaded(saved)) == repr(loaded(GOOD))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "norm.yaml: must map"),
        (codecs.BOM_UTF8 + b"- a\n", "norm.yaml: must map"),
        (b"a:\n\tb: 1\n", "norm.yaml:2: "),
        (b"a: \xb5\n", "norm.yaml: is not UTF-8"),
        (b"a: 2026-13-45\n", "norm.yaml: has a value"),
        (b"a: &a {b: *a}\n", "norm.yaml: holds itself"),
        (b"a: !!python/name:math.pi\n", "norm.yaml:1: could not determine a constructor"),
        (planted("N: 64", "H: 64"), "norm.yaml:23: rms_norm: workloads[0].dims.H: duplicate key"),
        (GOOD + "  flops: 0\n", "norm.yaml:24: rms_norm: flops: duplicate key, first on line 21"),
        (GOOD + GOOD, "norm.yaml:25: rms_norm: duplicate key, first on line 2"),
    ],
    ids=range(10),
)
def test_a_malformed_file_is_named(loaded, content, message):
    with pytest.raises(ManifestError, match="^" + re.escape(message)):
        loaded(content)


def test_subfolders_are_read_and_an_op_is_defined_once(loaded):
    [entry] = loaded(GOOD, "layers/norm.yaml").values()
    assert (entry.file, entry.family) == ("layers/norm.yaml", "norm")
    with pytest.raises(ManifestError, match=r"other\.yml: rms_norm: is also defined in layers/"):
        loaded(GOOD, "other.yml")


def test_like_merges_removes_and_reorders(loaded):
    changes = "other: {like: rms_norm, inputs: {x: {values: [0, 1]}}, params: {rounding: null}}\n"
    base, other = loaded(GOOD + changes).values()
    assert list(other.inputs) == ["weight", "x"]
    assert str((other.inputs["x"].shape, other.inputs["x"].values)) == "([N, H], [0, 1])"
    assert base.params.keys() - other.params.keys() == {"rounding"}
    assert base.inputs["x"].values is None


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("2 * N + 7 // 2 - N % 3", 10),
        ("0 < N <= 3", False),
        ("max(N, 9) if not absent else 1 / 0", 9),
        ("absent or promote(float16, bfloat16)", "float32"),
        ("absent and 1 / 0", None),
    ],
)
def test_expressions(text, value):
    assert Expression(text)({"N": 4, "absent": None}) == value


@pytest.mark.parametrize(
    "text",
    ["N.real", "N[0]", "(lambda: 1)()", "[n for n in N]", "2 ** N", "max(N, key=N)", "f'{N}'"],
)
def test_the_rest_of_python_is_refused(text):
    with pytest.raises(ValueError, match="which expressions may not"):
        Expression(text)


def test_an_expression_is_never_run(loaded, tmp_path):
    with pytest.raises(ManifestError, match=r"norm.yaml: rms_norm: flops: .* uses Call"):
        loaded(planted("4 * N * H", f"open('{tmp_path / 'ran'}', 'w')"))
    assert not (tmp_path / "ran").exists()


def test_case_ids(loaded):
    [entry] = loaded(planted("[float16]", "[float16, {T: bfloat16, W: float32}]")).values()
    assert {case.id: case.given["W"] for case in entry.cases()} == {
        "rms_norm/small/float16": "float16",
        "rms_norm/small/bfloat16+float32": "float32",
    }
    ids = [case.id for entry in ENTRIES for case in entry.cases()]
    assert len(set(ids)) == len(ids)


def test_selection_by_name_pattern_and_family():
    assert select(None) == ENTRIES
    assert select(["exp", "ex[p]"]) == [entries()["exp"]]
    assert select(["norm"]) == [entry for entry in ENTRIES if entry.family == "norm"]
    with pytest.raises(ManifestError, match="did you mean 'rms_norm'"):
        select(["rmsnorm"])


def test_the_command_stops_at_the_level_asked_for(loaded, validator, tmp_path):
    assert validator(tmp_path) == (1, f"{tmp_path}: holds no entries\n")
    loaded(planted("default: 1e-6", "default: 1e-5"))
    assert validator(tmp_path, "--level", "schema")[0] == 0
    assert validator(tmp_path / "norm.yaml", "--level", "schema")[0] == 0
    status, printed = validator(tmp_path, "--level", "signature")
    assert status == 1 and printed.startswith("norm.yaml: rms_norm: params.eps.default: ")
    status, printed = validator(tmp_path / "absent.yaml")
    assert status == 1 and "absent.yaml" in printed


def test_the_page_names_every_field_and_its_examples_load(loaded):
    page = (ROOT / "docs" / "manifest.md").read_text(encoding="utf-8")
    kinds = [k for k in vars(model).values() if dataclasses.is_dataclass(k) and k is not model.Case]
    fields = {field.name for kind in kinds for field in dataclasses.fields(kind)}
    assert {name for name in fields if f"`{name}`" not in page} <= UNWRITTEN
    examples = "".join(re.findall(r"```yaml\n(.*?)```", page, re.DOTALL))
    manifest = loaded(examples, "gate.yaml")
    assert len(manifest) == 2 and of_the_file(manifest, "signature") == []
