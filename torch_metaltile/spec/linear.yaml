# Linear layers for a few tokens. docs/manifest.md describes the fields.
linear:
  dims:
    N: {edges: [1, 0, 2, 3, 4, 5, 6, 7, 8, 9, 32, 33], cap: 3}
    O: {edges: [0, 1, 3, 4, 13, 130], cap: 13}
    H: {edges: [0, 1, 7, 8, 33, 576, 1031, 4104, 8203], cap: 1040}
  independent: N
  inputs:
    x: {shape: [N, H], dtype: T}
    weight: {shape: [O, H], dtype: T, values: [-0.1, 0.1]}
    bias: {shape: [O], dtype: T, optional: true}
    residual: {shape: [N, O], dtype: R, optional: true}
  outputs:
    y: {shape: [N, O], dtype: "promote(T, R) if residual else T"}
  selects: {N: [1, 2, 3, 4, 8, 9]}
  reference: linear_reference
  tolerance: {kind: like_eager}
  autocast: [x, weight, bias]
  bytes: x + weight + bias + residual + y
  flops: 2 * N * O * H
  workloads:
    - {label: moe-decode, dims: {N: 1, O: 2048, H: 4096}, dtypes: [bfloat16], present: [residual]}
    - {label: llama-8b-o, dims: {N: 1, O: 4096, H: 4096}, dtypes: floats}
    - {label: llama-8b-up, dims: {N: 1, O: 14336, H: 4096}, dtypes: [bfloat16]}
    - {label: llama-8b-down, dims: {N: 1, O: 4096, H: 14336}, dtypes: [bfloat16]}
    - {label: llama-8b-up-4-tokens, dims: {N: 4, O: 14336, H: 4096}, dtypes: [bfloat16]}
    - {label: llama-8b-up-8-tokens, dims: {N: 8, O: 14336, H: 4096}, dtypes: [bfloat16]}
    - {label: qwen3-8b-o-4-tokens, dims: {N: 4, O: 4096, H: 4096}, dtypes: [bfloat16], present: [residual]}
    - {label: qwen3-8b-o-8-tokens, dims: {N: 8, O: 4096, H: 4096}, dtypes: [bfloat16], present: [residual]}
    - {label: qwen3-8b-o-16-tokens, dims: {N: 16, O: 4096, H: 4096}, dtypes: [bfloat16], present: [residual]}
    - {label: qwen3-8b-o-32-tokens, dims: {N: 32, O: 4096, H: 4096}, dtypes: [bfloat16], present: [residual]}
    - {label: qwen3-8b-down-4-tokens, dims: {N: 4, O: 4096, H: 12288}, dtypes: [bfloat16], present: [residual]}
    - {label: qwen3-8b-down-8-tokens, dims: {N: 8, O: 4096, H: 12288}, dtypes: [bfloat16], present: [residual]}
    - {label: qwen3-8b-down-16-tokens, dims: {N: 16, O: 4096, H: 12288}, dtypes: [bfloat16], present: [residual]}
    - {label: qwen3-8b-down-32-tokens, dims: {N: 32, O: 4096, H: 12288}, dtypes: [bfloat16], present: [residual]}
    - {label: qwen3-8b-head-4-tokens, dims: {N: 4, O: 151936, H: 4096}, dtypes: [bfloat16], only: gpu}
    - {label: qwen3-8b-head-8-tokens, dims: {N: 8, O: 151936, H: 4096}, dtypes: [bfloat16], only: gpu}
    - {label: qwen3-8b-head-16-tokens, dims: {N: 16, O: 151936, H: 4096}, dtypes: [bfloat16], only: gpu}
    - {label: qwen3-8b-head-32-tokens, dims: {N: 32, O: 151936, H: 4096}, dtypes: [bfloat16], only: gpu}
    - {label: qwen3-0.6b-down-8-tokens, dims: {N: 8, O: 1024, H: 3072}, dtypes: [bfloat16]}

multi_linear:
  like: linear
  dims:
    N: {edges: [1, 0, 2, 4, 5, 8, 9]}
    O: {}
    H: {}
  inputs:
    weight: null
    bias: null
    residual: null
    weights: {shape: [O, H], dtype: T, values: [-0.1, 0.1], count: 3}
    biases: {shape: [O], dtype: T, optional: true, count: 3}
    norm_weight: {shape: [H], dtype: W, optional: true, values: [0.25, 2]}
  params:
    eps: {default: 1.0e-6, tries: [0.01]}
    weight_offset: {default: 0.0, tries: [1.0]}
  outputs:
    y: {dtype: T, count: 3}
  rules:
    - {holds: eps >= 0, broken_by: {eps: -1.0}}
  reference: multi_linear_reference
  autocast: [x, weights, biases]
  bytes: x + weights + biases + norm_weight + y
  flops: 6 * N * O * H
  workload_defaults: {present: [norm_weight]}
  workloads:
    - {label: llama2-7b-qkv, dims: {N: 1, O: 4096, H: 4096}, dtypes: [bfloat16]}
    # As many rows in all as q, k and v have, which are 4096, 1024 and 1024.
    - {label: qwen3-8b-qkv-4-tokens, dims: {N: 4, O: 2048, H: 4096}, dtypes: [bfloat16]}
    - {label: qwen3-8b-qkv-8-tokens, dims: {N: 8, O: 2048, H: 4096}, dtypes: [bfloat16]}
    - {label: qwen3-8b-qkv-16-tokens, dims: {N: 16, O: 2048, H: 4096}, dtypes: [bfloat16]}
    - {label: qwen3-8b-qkv-32-tokens, dims: {N: 32, O: 2048, H: 4096}, dtypes: [bfloat16]}

gated_linear:
  like: multi_linear
  inputs:
    weights: null
    biases: null
    gate_weight: {shape: [O, H], dtype: T, values: [-0.1, 0.1]}
    up_weight: {shape: [O, H], dtype: T, values: [-0.1, 0.1]}
    norm_weight: {}
  params:
    activation: {default: silu, choices: [silu, gelu, gelu_tanh, clamped_silu]}
    alpha: {default: 1.702, tries: [1.0]}
    limit: {default: 7.0, tries: [0.5]}
  outputs:
    y: {count: null}
  reference: gated_linear_reference
  autocast: [x, gate_weight, up_weight]
  bytes: x + gate_weight + up_weight + norm_weight + y
  flops: 4 * N * O * H
  workloads:
    - {label: llama-8b-mlp, dims: {N: 1, O: 14336, H: 4096}, dtypes: [bfloat16]}
    - {label: qwen3-8b-mlp-4-tokens, dims: {N: 4, O: 12288, H: 4096}, dtypes: [bfloat16]}
    - {label: qwen3-8b-mlp-8-tokens, dims: {N: 8, O: 12288, H: 4096}, dtypes: [bfloat16]}
    - {label: qwen3-8b-mlp-16-tokens, dims: {N: 16, O: 12288, H: 4096}, dtypes: [bfloat16]}
    - {label: qwen3-8b-mlp-32-tokens, dims: {N: 32, O: 12288, H: 4096}, dtypes: [bfloat16]}
