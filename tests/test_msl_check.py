"""The check of what Apple's compiler refuses: each rule, valid shaders, and our own kernels."""

import shutil

import pytest

from torch_metaltile._build.codegen import mps_text
from torch_metaltile._build.kernels import Source

from .helpers import ROOT, linux_only, python

pytestmark = linux_only

HEAD = "#include <metal_stdlib>\nusing namespace metal;\n"
SAMPLES = sorted((ROOT / "tests" / "msl_check" / "valid").glob("*.metal"))
FAMILIES = sorted((ROOT / "metal").glob("*.metal"))


def check(text):
    from . import msl_check  # needs libclang, which a Mac is not given

    return msl_check.check(text, "k.metal")


def body(statements):
    return (
        "kernel void k(device float* d, constant float* c, device bfloat* b, device half* h) {\n"
        f"{statements} // here\n}}"
    )


def kernel(parameters):
    return f"kernel void k(\n{parameters}) {{}} // here"


def instantiated(definition, argument):
    return (
        f"template <typename T>\n{definition}\n"
        f'template [[host_name("k")]] kernel decltype(k<{argument}>) k<{argument}>;'
    )


MEMBER = "struct S {{ float x; float get() const {} {{ return x; }} }};\n"
TEMPLATE = "template <typename T> kernel void k(device T* x) {}"
MATRIX = "simdgroup_float8x8 m; "
UNQUALIFIED = "must name its address space"
NOT_CONSTANT = "must be constant"
LACKING = ["erf", "erfc", "erfinv", "expm1", "log1p", "cbrt", "nearbyint", "expf", "sqrtf"]
RESERVED = ["vertex", "fragment", "bfloat16", "float16", "float8", "half8", "int8", "uint8"]
RESERVED += ["int16", "uint16", "quad", "complex", "uchar16", "long8"]

# Each is refused on the line marked `here`, or else on its last, for a reason with these words.
REFUSED = {
    "address spaces": [
        ("void f(float* p) {}", UNQUALIFIED),
        ("void f(const float& x) {}", UNQUALIFIED),
        ("float* f(thread float* p) { return p; }", UNQUALIFIED),
        ("struct S { float* p; };", UNQUALIFIED),
        ("typedef float* Pointer;", UNQUALIFIED),
        (body("float* p = d;"), UNQUALIFIED),
        (body("float x; float& r = x;"), UNQUALIFIED),
        (body("float* rows[2] = {d, d};"), UNQUALIFIED),
        (body("d[0] = *(float*)d;"), UNQUALIFIED),
        (body("d[0] = reinterpret_cast<float4*>(d)->x;"), UNQUALIFIED),
        (instantiated("kernel void k(device T* x) {\nT* p = x; // here\n}", "int"), UNQUALIFIED),
        (body("thread float* p = d;"), "type 'device float *'"),
        (body("device const float* p = c;"), "type 'constant float *'"),
        (body("auto p = (threadgroup float*)d;"), "mismatching address spaces"),
        (body("auto p = reinterpret_cast<constant float*>(d);"), "not allowed"),
        ("void f(thread float* p);\n" + body("f(d);"), "no matching function"),
        ("void f(thread const float& x);\n" + body("f(d[0]);"), "cannot bind to device"),
        ("void f(thread const int2& x);\nvoid g(constant int2& x) { f(x); }", "bind to constant"),
        ("void f(device float x) {}", "may not be qualified"),
        ("void f(constant float x) {}", "may not be qualified"),
        ("void f(thread float x) {}", "may not be qualified"),
        ("void f(threadgroup float x) {}", "may not be qualified"),
        (body("c[0] = 1.0f;"), "read-only"),
    ],
    "scope": [
        ("float x = 1.0f;", NOT_CONSTANT),
        ("const int x = 1;", NOT_CONSTANT),
        ("constexpr int x = 1;", NOT_CONSTANT),
        ("namespace n { static constexpr int x = 1; }", NOT_CONSTANT),
        ("struct S { static constexpr int x = 1; };", NOT_CONSTANT),
        ("device float x;", NOT_CONSTANT),
        ("threadgroup float x[4];", NOT_CONSTANT),
        ("void f() { threadgroup float x[4]; }", "in a kernel's body"),
        ("template <int N> void f() { threadgroup float x[N]; }", "in a kernel's body"),
        (body("static int x = 0;"), "no static local"),
        (body("device float x;"), "local variable cannot be device"),
    ],
    "members": [
        (MEMBER.format("") + "float f(device S* s) { return s->get(); }", "this one is device"),
        (MEMBER.format("") + "float f(constant S& s) { return s.get(); }", "this one is constant"),
        (MEMBER.format("threadgroup") + "float f(S s) { return s.get(); }", "this one is thread"),
        (MEMBER.format("thread") + "float f(device S& s) { return s.get(); }", "cannot initialize"),
        (MEMBER.format("device") + "float f(S s) { return s.get(); }", "cannot initialize"),
        ("struct S { void operator()() {} };\nvoid f(device S& s) { s(); }", "this one is device"),
        ("struct S { float x; thread float& get() { return x; } };", "changes address space"),
    ],
    "missing": [
        (body("double x = 1;"), "no double"),
        (body("d[0] = double(d[1]);"), "no double"),
        (body("unsigned long long x = 1;"), "no long long"),
        (body("d[0] = 1LL;"), "no long long"),
        (body("auto f = [](float x) { return x; };"), "no lambdas"),
        ("struct A {};\nstruct B : A {};", "no inheritance"),
        ("struct A { virtual void f(); };", "virtual"),
        (body("goto end; end:;"), "no goto"),
        (body("throw 1;"), "exceptions"),
        (body("try {} catch (...) {}"), "exceptions"),
        (body("auto p = new float;"), "new"),
        ("#include <cmath>", "no C++ library"),
        (body("d[0] = std::exp(d[0]);"), "undeclared identifier 'std'"),
        ("union U { float f; uint u; };", "avoid unions"),
        ("int f(int n) { return n ? f(n - 1) : 0; }", "avoid recursion"),
        ("int f(int);\nint g(int n) { return f(n); } int f(int n) { return g(n); }", "recursion"),
        (body("if constexpr (true) {}"), "not C++14"),
    ],
    "maths": [
        *((body(f"d[0] = {name}(d[0]);"), f"undeclared identifier '{name}'") for name in LACKING),
        (body("d[0] = metal::hypot(d[0], d[1]);"), "no member named 'hypot'"),
        (body("d[0] = max(d[0], 0);"), "ambiguous"),
        (body("d[0] = min(1u, 2);"), "ambiguous"),
        (body("d[0] = min(d[0], h[0]);"), "ambiguous"),
        (body("fast::exp(half4(1));"), "no matching function"),
        (body("precise::exp(half2(1));"), "no matching function"),
    ],
    "bfloat": [
        (body("b[0] = d[0];"), "no viable overloaded '='"),
        (body("bfloat x = 1.0f;"), "no viable conversion"),
        (body("bfloat x = h[0];"), "no viable conversion"),
        (body("half x = b[0];"), "no viable conversion"),
        (body("int x = b[0];"), "no viable conversion"),
        (body("b[0] += d[0];"), "needs a cast"),
        (body("d[0] = b[0] * h[0];"), "does not mix with half"),
        (body("bfloat x = exp(b[0]);"), "no viable conversion"),
        (body("max(b[0], b[1]);"), "no bfloat overload"),
        (body("exp(bfloat4(b[0]));"), "no matching function"),
        (body("dot(bfloat4(b[0]), bfloat4(b[1]));"), "no matching function"),
        (body("simd_sum(b[0]);"), "no bfloat"),
        (body("simd_shuffle(1ul, 0);"), "64-bit"),
        (instantiated("kernel void k(device T* x) {\n*x = 1.0f; // here\n}", "bfloat"), "'='"),
    ],
    "vectors": [
        (body("vec<float, 8> v;"), "2 to 4 wide"),
        (body("float4 v = half4(1);"), "no viable conversion"),
        (body("float4 v = float2(1);"), "no viable conversion"),
        (body("float4(1) + int4(1);"), "invalid operands"),
        (body("float4(1, 2, 3);"), "no matching constructor"),
        (body("float2(1).xz;"), "no member named 'xz'"),
        (body("as_type<ushort>(d[0]);"), "equal size"),
        ("struct P { float3 v; }; // here\nkernel void k(constant P& p) {}", "3-vector"),
    ],
    "reserved": [
        *((body(f"int {name} = 1;"), f"{name} is a reserved name") for name in RESERVED),
        *((body(f"int {name} = 1;"), "expected") for name in ["kernel", "device", "constant"]),
        *((body(f"int {name} = 1;"), "expected") for name in ["thread", "threadgroup"]),
        (body("int half = 1;"), "cannot combine"),
        ("void f(int kernel) {}", "kernel is a reserved name"),
    ],
    "kernels": [
        ("kernel int k() { return 0; }", "must return void"),
        (kernel("float scale"), "constant T&"),
        (kernel("uint n [[buffer(0)]]"), "constant T&"),
        (kernel("thread float* p"), "must be device or constant"),
        (kernel("device int* a [[buffer(1)]], device int* b [[buffer(1)]]"), "used twice"),
        (kernel("device int* a [[buffer(31)]]"), "from 0 to 30"),
        (kernel("uint a [[thread_position_in_grid]], uint2 b [[threads_per_grid]]"), "one width"),
        (kernel("float a [[thread_position_in_grid]]"), "must be a uint"),
        (kernel("uint2 a [[thread_index_in_simdgroup]]"), "must be a uint"),
        (kernel("uint a [[thread_id]]"), "unknown attribute"),
        ("kernel void k() [[max_total_threads_per_threadgroup(64)]] {}", "before the function"),
        (TEMPLATE, "explicit instantiation"),
        (TEMPLATE + "\ntemplate kernel void k<int>(device int*);", "needs a host_name"),
        (
            TEMPLATE + '\ntemplate [[host_name("a")]] kernel void k<int>(device int*);'
            '\ntemplate [[host_name("a")]] kernel void k<half>(device half*);',
            "two kernels are named 'a'",
        ),
    ],
    "text": [
        (body("d[0] = 0.5;"), "write 0.5f"),
        ("#define TENTH 1e-1\n" + body("d[0] = TENTH;"), "write 0.5f"),
        ("// x\N{SUPERSCRIPT TWO}", "not ASCII"),
        ("/* two\nlines */ float x;", NOT_CONSTANT),
    ],
    "simdgroup_matrix": [
        (body("simdgroup_matrix<int, 8, 8> m;"), "half, bfloat or float"),
        (body("simdgroup_matrix<float, 16, 16> m;"), "8 by 8"),
        (body(MATRIX + "simdgroup_load(m, h);"), "no matching function"),
        (body(MATRIX + "simdgroup_load(m, c);"), "no matching function"),
        (body(MATRIX + "float x[64]; simdgroup_load(m, x);"), "no matching function"),
        (body(MATRIX + "simdgroup_store(m, b);"), "no matching function"),
        (body(MATRIX + "m.thread_elements()[2] = 0;"), "elements 0 and 1"),
    ],
}


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        pytest.param(*case, id=f"{topic} {i}")
        for topic, cases in REFUSED.items()
        for i, case in enumerate(cases)
    ],
)
def test_refuses(source, reason):
    text = HEAD + source
    problems = check(text)
    assert {p.line for p in problems} == {text.partition("// here")[0].count("\n") + 1}, problems
    assert any(reason in p.reason for p in problems), problems


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.stem)
def test_accepts(sample):
    assert check(sample.read_text()) == []


def test_line_directives_name_the_place():
    problems = check('float x;\n#line 40 "lib/a.h"\n\nfloat y;\n// \N{DEGREE SIGN}\n')
    assert [p[:2] for p in problems] == [("k.metal", 1), ("lib/a.h", 41), ("lib/a.h", 42)]


def test_the_command(tmp_path):
    good, bad, missing = (tmp_path / f"{name}.metal" for name in ("good", "bad", "missing"))
    good.write_bytes(b"\xef\xbb\xbf#define ONE \\\r\n  1\r\nconstant int x = ONE;\r\n")
    bad.write_bytes(b"\r\n// \xff\r\n")
    assert python("-m", "tests.msl_check", good).stdout == ""
    done = python("-m", "tests.msl_check", bad, good, missing, check=False)
    assert done.returncode == 1
    assert done.stdout.splitlines() == [
        f"{bad}:2: a character is not ASCII",
        f"{missing}: No such file or directory",
    ]


def test_the_command_checks_a_family_in_both_forms_without_torch(tmp_path):
    metal = shutil.copytree(ROOT / "metal", tmp_path / "metal")
    (metal / "planted.metal").write_text(
        '#include "map.h"\n'
        "template <typename T> [[max_total_threads_per_threadgroup(32)]]\n"
        "kernel void k(device T* x [[buffer(0)]]) {\n"
        "#if ALIGNED\n  x[0] = 1.0f;\n#else\n  T* p = x;\n#endif\n}\n"
        "// variants: k<T> for T in floats\n"
    )
    done = python("-Ximporttime", "-m", "tests.msl_check", metal / "planted.metal", check=False)
    places = [line.partition(": ")[0] for line in done.stdout.splitlines()]
    assert places == ["metal/planted.metal:5", "metal/planted.metal:7"]
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "tests.msl_check" in imported
    assert "torch" not in imported


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES, ids=lambda path: path.stem)
@pytest.mark.parametrize("aligned", [True, False], ids=["aligned", "unaligned"])
def test_every_variant_as_metal_gets_it(family, aligned):
    source = Source.read(family)
    assert list(map(str, check(mps_text(source, source.variants, aligned)))) == []
