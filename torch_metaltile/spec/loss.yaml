# Cross entropy. docs/manifest.md describes the fields.
cross_entropy:
  dims:
    N: {edges: [0, 1, 3, 300], cap: 5}
    V: {edges: [1, 3, 8, 17, 64, 65, 1031, 8192, 8203, 20000], cap: 1000}
  inputs:
    logits: {shape: [N, V], dtype: T}
    target: {shape: [N], dtype: I, dtypes: [int64, int32], values: [0, V]}
  params:
    ignore_index: {default: -100, tries: [0]}
    reduction: {default: mean, choices: [mean, sum, none]}
  outputs:
    loss: {shape: ["N if reduction == 'none' else None"], dtype: float32}
  rules:
    - {holds: V > 0, broken_by: {V: 0}}
  selects: {N: [8, 5]}
  reference: cross_entropy_reference
  tolerance: {kind: like_eager}
  helpers: [cross_entropy_forward, cross_entropy_backward]
  one_launch: false
  bytes: logits + target + loss
  flops: 4 * N * V
  workloads:
    - {label: smollm2-512, dims: {N: 512, V: 49152}, only: cpu, dtypes: [bfloat16, float32]}
    - {label: qwen3-4k, dims: {N: 4096, V: 151936}, only: gpu, dtypes: floats}
    - {label: gpt2-odd-4k, dims: {N: 4096, V: 50257}, only: gpu, dtypes: [bfloat16]}

linear_cross_entropy:
  like: cross_entropy
  dims:
    H: {edges: [1, 8, 20], cap: 24}
    V: {}
  inputs:
    logits: null
    hidden: {shape: [N, H], dtype: T}
    weight: {shape: [V, H], dtype: T, values: [-0.2, 0.2]}
    target: {}
  reference: linear_cross_entropy_reference
  helpers: [linear_cross_entropy_forward, linear_cross_entropy_backward]
  autocast: [hidden, weight]
  bytes: hidden + weight + target + loss
  flops: 2 * N * V * H
  workloads:
    - {label: smollm2-train-512, dims: {N: 512, V: 49152, H: 576}, only: cpu, dtypes: [float32], backward: true}
    - {label: qwen3-0.6b-train-16k, dims: {N: 16384, V: 151936, H: 1024}, only: gpu, dtypes: [bfloat16], backward: true}
