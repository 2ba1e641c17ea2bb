# The unary ops. docs/manifest.md describes the fields.
exp:
  dims:
    N: {edges: [0, 1, 3], cap: 2}
    H: {edges: widths, cap: 520}
  independent: N
  inputs:
    x: {shape: [N, H], dtype: T}
  outputs:
    y: {shape: [N, H], dtype: T}
  reference: torch.exp
  tolerance: {kind: unary, gradient: unary_gradient}
  helpers: [unary_backward]
  bytes: x + y
  flops: N * H
  workloads:
    - {label: llama-8b-4k, dims: {N: 4096, H: 4096}, only: cpu, dtypes: floats}
    - {label: llama-8b-16k, dims: {N: 16384, H: 4096}, only: gpu, dtypes: floats}

gelu:
  like: exp
  params:
    approximate: {default: none, choices: [none, tanh]}
  selects: {approximate: [none, tanh]}
  reference: gelu_reference
  tolerance: {kind: gelu}
  workloads:
    - {label: llama-8b-4k, dims: {N: 4096, H: 4096}, only: cpu, dtypes: floats}
    - {label: llama-8b-16k, dims: {N: 16384, H: 4096}, only: gpu, dtypes: floats}
    - {label: tanh-4k, dims: {N: 4096, H: 4096}, only: cpu, dtypes: floats, params: {approximate: tanh}}
    - {label: tanh-16k, dims: {N: 16384, H: 4096}, only: gpu, dtypes: floats, params: {approximate: tanh}}

abs: {like: exp, reference: torch.abs, tolerance: {kind: exact}}
acos: {like: exp, reference: torch.acos, inputs: {x: {values: [-1, 1]}}}
acosh: {like: exp, reference: torch.acosh, inputs: {x: {values: [1, 20]}}}
asin: {like: exp, reference: torch.asin, inputs: {x: {values: [-1, 1]}}}
asinh: {like: exp, reference: torch.asinh}
atan: {like: exp, reference: torch.atan}
atanh: {like: exp, reference: torch.atanh, inputs: {x: {values: [-0.99, 0.99]}}}
ceil: {like: exp, reference: torch.ceil, tolerance: {kind: exact}}
cos: {like: exp, reference: torch.cos}
cosh: {like: exp, reference: torch.cosh}
erf: {like: exp, reference: torch.erf}
erfinv: {like: exp, reference: torch.erfinv, inputs: {x: {values: [-0.99, 0.99]}}}
exp2: {like: exp, reference: torch.exp2}
expm1: {like: exp, reference: torch.expm1}
floor: {like: exp, reference: torch.floor, tolerance: {kind: exact}}
log: {like: exp, reference: torch.log, inputs: {x: {values: [0.01, 20]}}}
log10: {like: exp, reference: torch.log10, inputs: {x: {values: [0.01, 20]}}}
log1p: {like: exp, reference: torch.log1p, inputs: {x: {values: [-0.9, 20]}}}
log2: {like: exp, reference: torch.log2, inputs: {x: {values: [0.01, 20]}}}
neg: {like: exp, reference: torch.neg, tolerance: {kind: exact}}
recip: {like: exp, reference: torch.reciprocal}
relu: {like: exp, reference: torch.relu, tolerance: {kind: equal}}
round: {like: exp, reference: torch.round, tolerance: {kind: exact}}
rsqrt: {like: exp, reference: torch.rsqrt, inputs: {x: {values: [0.01, 20]}}}
sigmoid: {like: exp, reference: torch.sigmoid}
sign: {like: exp, reference: torch.sign, tolerance: {kind: equal}}
silu: {like: exp, reference: torch.nn.functional.silu}
sin: {like: exp, reference: torch.sin}
sinh: {like: exp, reference: torch.sinh}
softplus: {like: exp, reference: torch.nn.functional.softplus}
sqrt: {like: exp, reference: torch.sqrt, inputs: {x: {values: [0.01, 20]}}}
square: {like: exp, reference: torch.square}
tan: {like: exp, reference: torch.tan}
tanh: {like: exp, reference: torch.tanh}
trunc: {like: exp, reference: torch.trunc, tolerance: {kind: exact}}
