# The causal convolution. docs/manifest.md describes the fields.
causal_conv1d:
  dims:
    B: {edges: [0, 1, 2], cap: 2}
    N: {edges: [1, 4], cap: 3}
    S: {edges: [0, 1, 2, 4, 5, 64, 67], cap: 9}
    K: {edges: [1, 2, 4, 7]}
    C: {edges: [0, 1, 7, 16, 33, 136, 2056], cap: 40}
  inputs:
    x: {shape: [B, C, S], dtype: T, order: [0, 2, 1]}
    weight: {shape: [C, K], dtype: W}
    bias: {shape: [C], dtype: W, optional: true}
    state: {shape: [N if cu_seqlens else B, C, K - 1], dtype: T, optional: true}
    cu_seqlens: {shape: [N + 1], dtype: I, dtypes: [int32, int64], cuts: B * S, optional: true, gradient: false}
  params:
    activation: {default: null, choices: [null, silu, swish]}
  outputs:
    y: {shape: [B, C, S], dtype: T}
    last_state: {shape: [N if cu_seqlens else B, C, K - 1], dtype: T}
  rules:
    - {holds: N > 0 or not cu_seqlens, broken_by: {N: 0, cu_seqlens: true}}
  selects: {W: [float32], I: [int32]}
  one_launch: false
  helpers: [conv_forward, conv_backward]
  reference: causal_conv1d_reference
  eager: causal_conv1d_eager
  tolerance: {kind: like_eager}
  bytes: x + y
  flops: 2 * B * C * S * K
  workload_defaults: {params: {activation: silu}, dtypes: [bfloat16], only: gpu}
  workloads:
    - {label: qwen3.5-0.8b, dims: {B: 2, N: 1, S: 2048, K: 4, C: 6144}}
    - {label: train-qwen3.5-0.8b, dims: {B: 2, N: 1, S: 2048, K: 4, C: 6144}, backward: true}
    - {label: 256-tokens, dims: {B: 1, N: 1, S: 256, K: 4, C: 6144}, only: cpu}
    - {label: train-256-tokens, dims: {B: 1, N: 1, S: 256, K: 4, C: 6144}, only: cpu, backward: true}
