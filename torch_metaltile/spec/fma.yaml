# Scaled sums. docs/manifest.md describes the fields.
scalar_fma:
  dims:
    N: {edges: [0, 1, 3, 37], cap: 3}
    H: {edges: widths}
  independent: N
  inputs:
    scalar: {shape: [N, 1], dtype: S}
    value: {shape: [N, H], dtype: T}
    base: {shape: [N, H], dtype: B}
  outputs:
    y: {shape: [N, H], dtype: "promote(S, T, B)"}
  reference: scalar_fma_reference
  tolerance: {kind: rounded, terms: [scalar, value, base]}
  helpers: [scale_backward]
  bytes: scalar + value + base + y
  flops: 2 * N * H
  workloads:
    - {label: moe-decode, dims: {N: 1, H: 2048}, dtypes: [bfloat16]}
    - {label: moe-prefill, dims: {N: 512, H: 2048}, dtypes: [bfloat16]}
    - {label: llama-8b-512, dims: {N: 512, H: 4096}, only: cpu, dtypes: floats}
    - {label: odd-512, dims: {N: 511, H: 4095}, only: cpu, dtypes: [bfloat16]}
    - {label: llama-8b-5k, dims: {N: 5120, H: 4096}, only: cpu, dtypes: [bfloat16]}
    - {label: llama-8b-16k, dims: {N: 16384, H: 4096}, only: gpu, dtypes: floats}
    - {label: odd-16k, dims: {N: 16383, H: 4095}, only: gpu, dtypes: [bfloat16]}
    - {label: llama-8b-160k, dims: {N: 163840, H: 4096}, only: gpu, dtypes: [bfloat16]}

sigmoid_scalar_fma:
  like: scalar_fma
  inputs:
    scalar: null
    gate: {shape: [N, 1], dtype: S}
    value: {}
    base: {}
  reference: sigmoid_scalar_fma_reference
  tolerance: {terms: [value, base]}
  bytes: gate + value + base + y

scalar_fma_chain8:
  like: scalar_fma
  inputs:
    scalar: null
    value: null
    base: null
    scalars: {shape: [N, 1], dtype: S, count: 8}
    values: {shape: [N, H], dtype: T, count: 8}
  outputs:
    y: {dtype: "promote(S, T)"}
  reference: scalar_fma_chain8_reference
  tolerance: {terms: [scalars, values]}
  bytes: scalars + values + y
  flops: 15 * N * H
