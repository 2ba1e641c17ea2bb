# Casts. docs/manifest.md describes the fields.
cast_to_f32:
  dims:
    N: {edges: [0, 1, 3, 37], cap: 3}
    H: {edges: widths}
  independent: N
  inputs:
    x: {shape: [N, H], dtype: T}
  outputs:
    y: {shape: [N, H], dtype: float32}
  reference: cast_to_f32_reference
  tolerance: {kind: exact}
  bytes: x + y
  flops: 0
  workloads:
    - {label: moe-decode, dims: {N: 1, H: 2048}, dtypes: [bfloat16]}
    - {label: moe-prefill, dims: {N: 512, H: 2048}, dtypes: [bfloat16]}
    - {label: llama-8b-512, dims: {N: 512, H: 4096}, only: cpu, dtypes: [bfloat16, float16]}
    - {label: odd-512, dims: {N: 511, H: 4095}, only: cpu, dtypes: [bfloat16]}
    - {label: llama-8b-5k, dims: {N: 5120, H: 4096}, only: cpu, dtypes: [bfloat16]}
    - {label: llama-8b-16k, dims: {N: 16384, H: 4096}, only: gpu, dtypes: [bfloat16, float16]}
    - {label: odd-16k, dims: {N: 16383, H: 4095}, only: gpu, dtypes: [bfloat16]}
    - {label: llama-8b-160k, dims: {N: 163840, H: 4096}, only: gpu, dtypes: [bfloat16]}

silu_cast_to_f32:
  like: cast_to_f32
  reference: silu_cast_to_f32_reference
  tolerance: {kind: unary, gradient: unary_gradient}
  helpers: [unary_backward]
  flops: 4 * N * H

cast_f32_f16:
  like: cast_to_f32
  outputs:
    y: {dtype: float16}
  reference: cast_f32_f16_reference
  workloads:
    - {label: moe-decode, dims: {N: 1, H: 2048}, dtypes: [float32]}
    - {label: moe-prefill, dims: {N: 512, H: 2048}, dtypes: [float32]}
    - {label: llama-8b-512, dims: {N: 512, H: 4096}, only: cpu, dtypes: [float32]}
    - {label: odd-512, dims: {N: 511, H: 4095}, only: cpu, dtypes: [float32]}
    - {label: llama-8b-5k, dims: {N: 5120, H: 4096}, only: cpu, dtypes: [float32]}
    - {label: llama-8b-16k, dims: {N: 16384, H: 4096}, only: gpu, dtypes: [float32]}
    - {label: odd-16k, dims: {N: 16383, H: 4095}, only: gpu, dtypes: [float32]}
    - {label: llama-8b-160k, dims: {N: 163840, H: 4096}, only: gpu, dtypes: [float32]}

cast_f32_bf16:
  like: cast_f32_f16
  outputs:
    y: {dtype: bfloat16}
  reference: cast_f32_bf16_reference
