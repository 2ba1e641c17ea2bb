"""The extension compiles and links for arm64 macOS, against torch's macOS wheels."""

import re

import pytest

from torch_metaltile._build import recipe
from torch_metaltile._build.binaries import OLDEST_TORCH
from torch_metaltile._build.toolchain import BuildError
from torch_metaltile._native import catalogue

from ..helpers import ROOT, linux_only, python
from ..macos_build import cross, loader, macho, wheels

pytestmark = [pytest.mark.slow, linux_only]

OLDEST = "torch=={}.{}.0".format(*OLDEST_TORCH)
# With a floor, so that a pip which is kept from new releases fails instead of testing an old one.
NEWEST = (cross.SDK.parent / "requirements.txt").read_text().splitlines()[-1]
STAND_IN = "".join(
    (cross.SDK / f"{name}.framework/Headers/{name}.h").read_text()
    for name in ("Foundation", "Metal")
)


def mac_with(requirement):
    parts = ["torch/include/", "torch/lib/", "torch/utils/cpp_extension.py"]
    folder, version = wheels.unpacked(requirement, parts)
    return recipe.Target(folder / "torch", version, system="Darwin", machine="arm64")


@pytest.mark.parametrize("requirement", [OLDEST, NEWEST], ids=["oldest", "newest"])
def test_the_extension_links(requirement, capsys):
    target = mac_with(requirement)
    with capsys.disabled():
        print(f"\nbuilding for macOS against torch {target.torch_version}")
    torch = loader.libraries_of(target.torch_folder)
    folder = (
        wheels.FOLDER / f"for {target.torch_version}"
    )  # with a space, as many a Mac's paths have
    for sdk in (14, 15):
        path = cross.build(recipe.extension(ROOT, target, folder), folder, sdk)
        binary = macho.read(path)
        assert (binary.processor, binary.oldest_macos) == (macho.ARM64, (14, 0))
        assert "_PyInit__C" in binary.exports
        assert loader.unresolved(binary, torch) == []
        system = ("/usr/lib/", "/System/Library/Frameworks/")
        assert [n for n in binary.libraries if n not in torch and not n.startswith(system)] == []
        # Only the newer SDK declares the first; macOS 14 needs the second with either.
        assert (b"setMathMode:" in path.read_bytes()) == (sdk >= 15)
        assert b"setFastMathEnabled:" in path.read_bytes()


@pytest.mark.parametrize("family", catalogue.sources, ids=lambda source: source.name)
def test_the_neon_kernels_link(family, tmp_path):
    library = macho.read(cross.build_kernels(family, tmp_path))
    assert (library.processor, library.oldest_macos) == (macho.ARM64, (14, 0))
    assert {f"_{variant.name}" for variant in family.variants} <= library.exports
    assert set(library.imports.values()) <= {loader.LIBSYSTEM}


def build_planted(folder, text, sdk=15):
    target = mac_with(OLDEST)
    source = folder / "planted.mm"
    planted = recipe.Recipe(
        [recipe.Unit("planted", source)],
        [*recipe.common_flags(ROOT, target), "-fvisibility=default"],
        recipe.link_flags(target),
        {source: f"#include <Metal/Metal.h>\n#include <charconv>\n#include <string>\n{text}"},
    )
    binary = macho.read(cross.build(planted, folder, sdk))
    return loader.unresolved(binary, loader.libraries_of(target.torch_folder))


def test_missing_symbols_are_caught(tmp_path):
    text = """
        namespace at { void absent(std::string); int get_num_threads(); }
        extern "C" void PyAbsent(), omp_absent();
        void f() { at::absent(""), at::get_num_threads(), PyAbsent(), omp_absent(); }
    """
    python_symbol, torch_symbol, openmp_symbol = build_planted(tmp_path, text)
    assert (python_symbol, openmp_symbol) == ("_PyAbsent", "_omp_absent")
    assert torch_symbol.startswith("__ZN2at6absent")


@pytest.mark.parametrize(
    ("statement", "sdk", "reason"),
    [
        ("[options setMathMode:MTLMathModeSafe]", 15, "only available on macOS 15"),
        ("[options setMathMode:MTLMathModeSafe]", 14, "undeclared identifier"),
        ("[options setFastMath:NO]", 15, "'-setFastMath:' not found"),
        ("float x; std::from_chars(nullptr, nullptr, x)", 15, "unavailable: introduced in macOS"),
    ],
    ids=["newer macOS", "newer SDK", "wrong selector", "newer libc++"],
)
def test_what_macos_14_lacks_is_caught(tmp_path, statement, sdk, reason):
    with pytest.raises(BuildError, match=reason):
        build_planted(tmp_path, f"void f(MTLCompileOptions* options) {{ {statement}; }}", sdk)


@pytest.fixture(scope="module")
def metal_cpp():
    """Apple's open-source C++ binding of Metal, which MLX's wheel carries."""
    headers = "mlx/include/metal_cpp/"
    folder, _ = wheels.unpacked("mlx-metal", [headers])
    return "".join(path.read_text() for path in (folder / headers).glob("*/*.hpp"))


def in_cpp(objective_c):
    """A pattern for metal-cpp's spelling of a type."""
    name = re.sub(r"id<(\w+)>", r"\1*", objective_c).replace("BOOL", "bool")
    return "(?:const )?" + re.sub(r"^(MTL|NS)", r"(?:\1::)?", re.escape(name))


def test_the_stand_in_has_metals_selectors(metal_cpp):
    """The bridge compiles only if the stand-in declares all that it sends."""
    classes = re.findall(r"@(?:interface|protocol) (MTL|NS)(\w+) (.*?)@end", STAND_IN, re.DOTALL)
    methods = [
        (f"{prefix}::{owner}", *method)
        for prefix, owner, body in classes
        for method in re.findall(r"- \(([^)]+)\)([^;]+);", body)
    ]
    assert len(methods) == len(re.findall(r"^[-+] |@property", STAND_IN, re.MULTILINE)) > 0
    for owner, result, rest in methods:
        parts = re.findall(r"(\w+):\(([^)]+)\)", rest)
        selector = "".join(f"{name}:" for name, _ in parts) or rest
        symbol = selector.replace(":", "_")
        arguments = ", ".join(rf"{in_cpp(kind)} \w+" for _, kind in parts)
        sends = rf"{in_cpp(result)} {owner}::\w+\({arguments}\)[ const]*\s*{{[^}}]*_SEL\({symbol}\)"
        assert re.search(sends, metal_cpp), selector
        assert re.search(rf'_DEF_SEL\({symbol},\s*"{selector}"\)', metal_cpp), selector


def test_the_stand_in_has_metals_enum_values(metal_cpp):
    enums = re.findall(r"enum MTL(\w+) : NS(\w+) {(.*?)}", STAND_IN, re.DOTALL)
    assert len(enums) == STAND_IN.count("enum ") > 0
    for name, integer, body in enums:
        published = re.search(
            rf"_MTL_(?:ENUM|OPTIONS)\(NS::{integer}, {name}\) {{([^}}]*)", metal_cpp
        )
        assert published, name
        ours = {value.strip().removeprefix("MTL") for value in body.split(",")}
        assert ours <= {value.strip() for value in published[1].split(",")}


@pytest.mark.parametrize("version", ["3.10", "3.13"])
def test_every_extra_has_wheels_for_a_mac(version):
    resolved = python(
        *("-m", "uv", "pip", "compile", "pyproject.toml", "--all-extras", "--only-binary=:all:"),
        *("--no-binary=torch-metaltile", "--python-platform=aarch64-apple-darwin"),
        f"--python-version={version}",
        env={"MACOSX_DEPLOYMENT_TARGET": "14.0"},
    )
    names = set(re.findall(r"^([\w.-]+)==", resolved.stdout, re.MULTILINE))
    assert {"torch", "mlx", "transformers", "matplotlib", "pytest"} <= names
    for_linux = ("nvidia", "cuda", "triton", "liger", "helion", "ziglang", "libclang")
    assert [name for name in names if name.startswith(for_linux)] == []
