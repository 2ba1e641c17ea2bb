# The gated delta rule. docs/manifest.md describes the fields.
gated_delta_rule:
  dims:
    B: {edges: [0, 1, 2], cap: 2}
    N: {edges: [1, 3], cap: 3}
    S: {edges: [0, 1, 8, 17], cap: 5}
    KH: {edges: [1, 2], cap: 1}
    VH: {edges: [1, 2], cap: 2}
    DK: {edges: [3, 16, 72, 128, 136, 256], cap: 16}
    DV: {edges: [0, 1, 7, 32, 40, 136], cap: 24}
  inputs:
    q: {shape: [B, S, KH, DK], dtype: T}
    k: {shape: [B, S, KH, DK], dtype: T}
    v: {shape: [B, S, VH, DV], dtype: T}
    g: {shape: [B, S, VH], dtype: G, values: [-0.5, 0]}
    beta: {shape: [B, S, VH], dtype: W, values: [0, 1]}
    state: {shape: [N if cu_seqlens else B, VH, DK, DV], dtype: float32, optional: true}
    cu_seqlens: {shape: [N + 1], dtype: I, dtypes: [int32, int64], cuts: B * S, optional: true, gradient: false}
  outputs:
    o: {shape: [B, S, VH, DV], dtype: T}
    last_state: {shape: [N if cu_seqlens else B, VH, DK, DV], dtype: float32}
  rules:
    - {holds: VH % KH == 0, broken_by: {VH: 4, KH: 3}}
    - {holds: 0 < DK and DK <= 256, broken_by: {DK: 264}}
    - {holds: N > 0 or not cu_seqlens, broken_by: {N: 0, cu_seqlens: true}}
  selects: {G: [float32], W: [bfloat16], S: [2], VH: [1], DK: [15, 16, 136]}
  one_launch: false
  helpers: [gated_delta_rule_backward, sequence_bounds]
  reference: gated_delta_rule_reference
  eager: gated_delta_rule_eager
  tolerance: {kind: like_eager}
  bytes: q + k + v + g + beta + state + o + last_state
  flops: 7 * B * S * VH * DK * DV
  workload_defaults: {dtypes: [{T: bfloat16, G: float32}], only: gpu}
  workloads:
    - {label: 4x2048x16x128, dims: {B: 4, N: 1, S: 2048, KH: 16, VH: 16, DK: 128, DV: 128}}
    - {label: train-4x2048x16x128, dims: {B: 4, N: 1, S: 2048, KH: 16, VH: 16, DK: 128, DV: 128}, backward: true}
    - {label: 4x20480x16x128, dims: {B: 4, N: 1, S: 20480, KH: 16, VH: 16, DK: 128, DV: 128}}
    - {label: train-4x20480x16x128, dims: {B: 4, N: 1, S: 20480, KH: 16, VH: 16, DK: 128, DV: 128}, backward: true}
    - {label: qwen3.5-9b-prompt, dims: {B: 1, N: 1, S: 2048, KH: 16, VH: 32, DK: 128, DV: 128}}
    - {label: 1x1024x16x128, dims: {B: 1, N: 1, S: 1024, KH: 16, VH: 16, DK: 128, DV: 128}, only: cpu}
    - {label: train-1x1024x16x128, dims: {B: 1, N: 1, S: 1024, KH: 16, VH: 16, DK: 128, DV: 128}, only: cpu, backward: true}

gated_delta_step:
  dims:
    B: {edges: [0, 1, 2], cap: 2}
    KH: {edges: [1, 2], cap: 2}
    R: {edges: [1, 2], cap: 2}
    K: {edges: [1, 2, 4]}
    DK: {edges: [3, 16, 128, 136, 256], cap: 16}
    DV: {edges: [1, 7, 32, 72, 136], cap: 24}
  independent: B
  inputs:
    q: {shape: [B, KH, DK], dtype: T, gradient: false}
    k: {shape: [B, KH, DK], dtype: T, gradient: false}
    v: {shape: [B, KH, R, DV], dtype: T, gradient: false}
    z: {shape: [B, KH, R, DV], dtype: T, gradient: false}
    a: {shape: [B, KH, R], dtype: T, gradient: false}
    b: {shape: [B, KH, R], dtype: T, gradient: false}
    conv_weight: {shape: [KH * (2 * DK + R * DV), K], dtype: T, values: [-0.7, 0.7], gradient: false}
    a_log: {shape: [KH * R], dtype: W, values: [-2, 1], gradient: false}
    dt_bias: {shape: [KH * R], dtype: W, gradient: false}
    norm_weight: {shape: [DV], dtype: T, values: [0.25, 2], gradient: false}
    conv_state: {shape: [B, KH * (2 * DK + R * DV), K], dtype: T, written: true, gradient: false}
    state: {shape: [B, KH * R, DK, DV], dtype: float32, written: true, gradient: false}
  params:
    eps: {default: 1.0e-6, tries: [0.01]}
  outputs:
    y: {shape: [B, KH, R, DV], dtype: T}
  rules:
    - {holds: 0 < DK and DK <= 256, broken_by: {DK: 264}}
    - {holds: K > 0, broken_by: {K: 0}}
    - {holds: R * DV > 0, broken_by: {DV: 0}}
    - {holds: eps >= 0, broken_by: {eps: -1.0}}
  selects: {W: [float32], DK: [16, 136]}
  one_launch: false
  reference: gated_delta_step_reference
  tolerance: {kind: like_eager}
  bytes: q + k + v + z + conv_weight + 2 * (conv_state + state) + y
  flops: 7 * B * KH * R * DK * DV
  workloads:
    - {label: qwen3.5-0.8b, dims: {B: 1, KH: 16, R: 1, K: 4, DK: 128, DV: 128}, dtypes: [bfloat16]}
