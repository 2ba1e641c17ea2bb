# Gated activations. docs/manifest.md describes the fields.
sigmoid_mul:
  dims:
    N: {edges: [0, 1, 3, 37], cap: 3}
    H: {edges: widths}
  independent: N
  inputs:
    a: {shape: [N, H], dtype: T}
    b: {shape: [N, H], dtype: U}
  outputs:
    y: {shape: [N, H], dtype: "promote(T, U)"}
  reference: sigmoid_mul_reference
  tolerance: {kind: rounded}
  helpers: [gated_backward]
  bytes: a + b + y
  flops: 4 * N * H
  workloads:
    - {label: moe-decode, dims: {N: 1, H: 2048}, dtypes: [bfloat16]}
    - {label: moe-prefill, dims: {N: 512, H: 2048}, dtypes: [bfloat16]}
    - {label: llama-8b-512, dims: {N: 512, H: 4096}, only: cpu, dtypes: floats}
    - {label: odd-512, dims: {N: 511, H: 4095}, only: cpu, dtypes: [bfloat16]}
    - {label: llama-8b-5k, dims: {N: 5120, H: 4096}, only: cpu, dtypes: [bfloat16]}
    - {label: llama-8b-16k, dims: {N: 16384, H: 4096}, only: gpu, dtypes: floats}
    - {label: odd-16k, dims: {N: 16383, H: 4095}, only: gpu, dtypes: [bfloat16]}
    - {label: llama-8b-160k, dims: {N: 163840, H: 4096}, only: gpu, dtypes: [bfloat16]}

silu_mul:
  like: sigmoid_mul
  inputs:
    a: null
    b: null
    gate: {shape: [N, H], dtype: T}
    up: {shape: [N, H], dtype: U}
  reference: silu_mul_reference
  bytes: gate + up + y
  flops: 5 * N * H
  workloads:
    - {label: moe-decode, dims: {N: 8, H: 768}, dtypes: [bfloat16]}
    - {label: moe-prefill, dims: {N: 4096, H: 768}, dtypes: [bfloat16]}
    - {label: qwen3-0.6b-16k, dims: {N: 16384, H: 3072}, only: gpu, dtypes: floats}
    - {label: train-16k, dims: {N: 16384, H: 3072}, only: gpu, dtypes: [bfloat16], backward: true}

gelu_mul:
  like: silu_mul
  params:
    approximate: {default: none, choices: [none, tanh]}
  selects: {approximate: [none, tanh]}
  reference: gelu_mul_reference
  tolerance: {terms: gelu_mul_terms}
  flops: 10 * N * H
  workload_defaults: {params: {approximate: tanh}}
  workloads:
    - {label: gemma3-1b-512, dims: {N: 512, H: 6912}, only: cpu, dtypes: [bfloat16]}
    - {label: gemma3-1b-8k, dims: {N: 8192, H: 6912}, only: gpu, dtypes: floats}

clamped_silu_mul:
  like: silu_mul
  params:
    alpha: {default: 1.702, tries: [1.0]}
    limit: {default: 7.0, tries: [0.5]}
  rules:
    - {holds: alpha > 0, broken_by: {alpha: 0.0}}
    - {holds: limit > 0, broken_by: {limit: -1.0}}
  reference: clamped_silu_mul_reference
  tolerance: {terms: clamped_silu_mul_terms}
  flops: 10 * N * H
  workloads:
    - {label: gpt-oss-512, dims: {N: 2048, H: 2880}, only: cpu, dtypes: [bfloat16]}
    - {label: gpt-oss-train-8k, dims: {N: 32768, H: 2880}, only: gpu, dtypes: [bfloat16], backward: true}
