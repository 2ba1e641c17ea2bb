"""Which of torch's own ops a Mac can run on MPS."""

from importlib.resources import files

import yaml


def ops_with_mps_kernels():
    """From torch's list of its ops, which is the same file in its wheels for every platform.

    Ops that torch composes of others are not here: those never reach the device as themselves.
    """
    text = files("torchgen").joinpath("packaged/ATen/native/native_functions.yaml").read_bytes()
    listed = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    functions = {function["func"].partition("(")[0]: function for function in listed}

    def has_kernel(function):
        keys = {key.strip() for keys in function.get("dispatch", ()) for key in keys.split(",")}
        delegate = function.get("structured_delegate")
        return "MPS" in keys or bool(delegate and has_kernel(functions[delegate]))

    return [f"aten::{name}" for name, function in functions.items() if has_kernel(function)]
