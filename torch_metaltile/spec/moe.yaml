# Mixtures of experts. docs/manifest.md describes the fields.
moe_combine:
  dims:
    N: {edges: [0, 1, 3, 37], cap: 3}
    K: {edges: [0, 1, 2, 8, 11]}
    H: {edges: widths}
  independent: N
  inputs:
    values: {shape: [N, K, H], dtype: T}
    weights: {shape: [N, K], dtype: S}
  outputs:
    y: {shape: [N, H], dtype: "promote(T, S)"}
  reference: moe_combine_reference
  tolerance: {kind: rounded, terms: [values, weights]}
  helpers: [scale_backward]
  bytes: values + weights + y
  flops: 2 * N * K * H
  workloads:
    - {label: moe-decode, dims: {N: 1, K: 8, H: 2048}, dtypes: [bfloat16]}
    - {label: moe-prefill, dims: {N: 512, K: 8, H: 2048}, dtypes: [bfloat16]}
    - {label: qwen3-30b-16k, dims: {N: 16384, K: 8, H: 2048}, only: gpu, dtypes: floats}

moe_route:
  dims:
    N: {edges: [0, 1, 3, 9], cap: 3}
    E: {edges: [1, 2, 11, 32, 33, 128, 512]}
  independent: N
  inputs:
    logits: {shape: [N, E], dtype: T}
    choice_bias: {shape: [E], dtype: float32, values: [-0.1, 0.1], optional: true, gradient: false}
    expert_scales: {shape: [E], dtype: T, values: [0.5, 2], optional: true}
  params:
    k: {default: 8, required: true, tries: [1, 2, 11, 40]}
    renormalize: {default: true, choices: [true, false]}
    scoring: {default: softmax, choices: [softmax, sigmoid]}
    groups: {default: 1, tries: [4]}
    top_groups: {default: 1, tries: [2]}
    scale: {default: 1.0, tries: [2.5]}
  outputs:
    weights: {shape: [N, k], dtype: T}
    ids: {shape: [N, k], dtype: int64}
  rules:
    - {holds: k >= 1, broken_by: {k: 0}}
    - {holds: k <= E, broken_by: {k: 1000}}
    - {holds: top_groups >= 1 and top_groups <= groups and groups <= 32, broken_by: {groups: 1, top_groups: 2}}
    - {holds: groups == 1 or (E % groups == 0 and E >= 2 * groups and E // groups * top_groups >= k), broken_by: {groups: 7}}
  reference: moe_route_reference
  tolerance: {kind: like_eager}
  bytes: logits + weights + ids
  flops: N * E * k
  workloads:
    - {label: moe-decode, dims: {N: 1, E: 128}, dtypes: [bfloat16]}
    - {label: qwen3-next-decode, dims: {N: 1, E: 512}, dtypes: [bfloat16], params: {k: 10}}
    - {label: glm4-moe-decode, dims: {N: 1, E: 160}, dtypes: [float32], params: {scoring: sigmoid, scale: 2.5}, present: [choice_bias]}

moe_gate_up:
  dims:
    N: {edges: [0, 1, 3, 9], cap: 2}
    K: {edges: [0, 1, 3], cap: 3}
    E: {edges: [1, 5], cap: 5}
    F: {edges: [1, 2, 7, 40], cap: 6}
    H: {edges: [1, 7, 8, 33, 1031, 2048], cap: 264}
  independent: N
  inputs:
    x: {shape: [N, H], dtype: T}
    gate_up: {shape: [E, 2 * F, H], dtype: T, values: [-0.1, 0.1]}
    ids: {shape: [N, K], dtype: I, dtypes: [int64, int32], values: [0, E]}
    norm_weight: {shape: [H], dtype: W, optional: true, values: [0.25, 2]}
    bias: {shape: [E, 2 * F], dtype: T, optional: true}
  params:
    interleaved: {default: false, choices: [false, true]}
    eps: {default: 1.0e-6, tries: [0.01]}
    weight_offset: {default: 0.0, tries: [1.0]}
    activation: {default: silu, choices: [silu, gelu, gelu_tanh, clamped_silu]}
    alpha: {default: 1.702, tries: [1.0]}
    limit: {default: 7.0, tries: [0.5]}
  outputs:
    y: {shape: [N, K, F], dtype: T}
  rules:
    - {holds: eps >= 0, broken_by: {eps: -1.0}}
    - {holds: E > 0, broken_by: {E: 0}}
  reference: moe_gate_up_reference
  tolerance: {kind: like_eager}
  helpers: [moe_products, moe_products_backward]
  autocast: [x, gate_up, bias]
  bytes: x + gate_up // E * N * K + y
  flops: 4 * N * K * F * H
  workloads:
    - {label: qwen3-30b-decode, dims: {N: 1, K: 8, E: 128, F: 768, H: 2048}, dtypes: [bfloat16], present: [norm_weight]}

moe_down:
  dims:
    N: {edges: [0, 1, 3, 9], cap: 2}
    K: {edges: [0, 1, 3], cap: 3}
    E: {edges: [1, 5], cap: 5}
    H: {edges: [1, 4, 7, 40], cap: 6}
    G: {edges: [1, 24, 1031], cap: 24}
    F: {edges: [1, 7, 8, 33, 1031, 2048], cap: 264}
  independent: N
  inputs:
    hidden: {shape: [N, K, F], dtype: T}
    down: {shape: [E, H, F], dtype: T, values: [-0.1, 0.1]}
    ids: {shape: [N, K], dtype: I, dtypes: [int64, int32], values: [0, E]}
    weights: {shape: [N, K], dtype: T, values: [0, 1]}
    residual: {shape: [N, H], dtype: R, optional: true}
    shared_hidden: {shape: [N, G], dtype: T, optional: true}
    shared_down: {shape: [H, G], dtype: T, optional: true, values: [-0.1, 0.1]}
    shared_gate: {shape: [N, 1], dtype: T, optional: true}
    bias: {shape: [E, H], dtype: T, optional: true}
  outputs:
    y: {shape: [N, H], dtype: "promote(T, R) if residual else T"}
  rules:
    - {holds: E > 0, broken_by: {E: 0}}
    - holds: shared_hidden == shared_down and (shared_hidden or not shared_gate)
      broken_by: {shared_down: false}
  reference: moe_down_reference
  tolerance: {kind: like_eager}
  helpers: [moe_products, moe_products_backward, scale_backward]
  autocast: [hidden, down, shared_hidden, shared_down, bias]
  bytes: hidden + down // E * N * K + residual + shared_down + y
  flops: 2 * N * H * (K * F + G * shared_down)
  workloads:
    - {label: qwen3-30b-decode, dims: {N: 1, K: 8, E: 128, H: 2048, G: 1, F: 768}, dtypes: [bfloat16], present: [residual]}
    - label: qwen3-next-decode
      dims: {N: 1, K: 10, E: 512, H: 2048, G: 512, F: 512}
      dtypes: [bfloat16]
      present: [residual, shared_hidden, shared_down, shared_gate]
