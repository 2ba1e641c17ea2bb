# Quantised weights. docs/manifest.md describes the fields.
#
# G is the group size. The ranges of the scales and offsets give weights of about 0.1, around zero.
packed_to_dense:
  dims:
    O: {edges: [0, 1, 3, 9, 53], cap: 11}
    H: {edges: [32, 96, 128, 576, 2176, 8320], cap: 256}
    G: {edges: [16, 32, 64, 128]}
  independent: O
  inputs:
    codes: &codes {shape: [O, H * bits // 32], dtype: int32, gradient: false}
    scales: &scales
      shape: [O, H // G]
      dtype: "uint8 if kind == 'mxfp4' or kind == 'nvfp4' else S"
      values:
        - "119 if kind == 'mxfp4' else 1 if kind == 'nvfp4' else 0.0004 if kind == 'iq4' or bits == 8 else 0.1 / bits / bits"
        - "123 if kind == 'mxfp4' else 16 if kind == 'nvfp4' else 0.0008 if kind == 'iq4' or bits == 8 else 0.2 / bits / bits"
      gradient: false
    offsets: &offsets
      shape: [O, H // G]
      dtype: S
      values: [-0.1, -0.05]
      optional: true
      when: kind == 'affine'
      gradient: false
    factor: &factor {shape: [], dtype: float32, values: [0.5, 1.5], optional: true, gradient: false}
  params:
    bits: {default: 4, tries: [1, 2, 3, 5, 6, 8]}
    kind: {default: affine, choices: [affine, symmetric, mxfp4, nvfp4, iq4]}
    dtype: {default: float32, choices: [float32, float16, bfloat16]}
  outputs:
    y: {shape: [O, H], dtype: dtype}
  rules:
    - &widths {holds: bits != 7, broken_by: {bits: 7}}
    - &tables {holds: bits == 4 or kind == 'affine' or kind == 'symmetric', broken_by: {bits: 8, kind: iq4}}
    - &groups {holds: H % G == 0, broken_by: {H: 96, G: 64}}
  reference: packed_to_dense_reference
  tolerance: {kind: like_eager}
  bytes: codes + scales + offsets + y
  flops: 2 * O * H
  workloads:
    - {label: llama-8b-up, dims: {O: 14336, H: 4096, G: 64}, dtypes: [bfloat16], params: {dtype: bfloat16}}
    - {label: llama-8b-up-q6-k, dims: {O: 14336, H: 4096, G: 16}, dtypes: [float16], params: {dtype: bfloat16, bits: 6, kind: symmetric}}

packed_embedding_gather:
  like: packed_to_dense
  dims:
    N: {edges: [0, 1, 3, 37], cap: 5}
    O: {edges: [1, 7, 50]}
    H: {}
    G: {}
  independent: N
  inputs:
    ids: {shape: [N], dtype: I, dtypes: [int64, int32, uint32], values: [0, O], gradient: false}
    codes: {}
    scales: {}
    offsets: {}
    factor: {}
  params:
    dtype: null
    out_dtype: {default: float32, choices: [float32, float16, bfloat16]}
    scale: {default: 1.0, tries: [11.25]}
  outputs:
    y: {shape: [N, H], dtype: out_dtype}
  reference: packed_embedding_gather_reference
  bytes: (codes + scales + offsets) // O * N + ids + y
  flops: 2 * N * H
  workloads:
    - {label: smollm2-8k, dims: {N: 8192, O: 49152, H: 576, G: 64}, dtypes: [bfloat16], params: {out_dtype: bfloat16}}

packed_linear:
  like: packed_to_dense
  dims:
    N: {edges: [1, 0, 2, 3, 4, 5, 7, 8, 9, 32, 33], cap: 3}
    O: {}
    H: {edges: [32, 96, 128, 576, 2176]}
    G: {}
  independent: N
  inputs:
    x: {shape: [N, H], dtype: T}
    codes: {}
    scales: {}
    offsets: {}
    factor: {}
    bias: {shape: [O], dtype: T, optional: true}
    residual: {shape: [N, O], dtype: R, optional: true}
  params:
    dtype: null
  outputs:
    y: {shape: [N, O], dtype: "promote(T, R) if residual else T"}
  reference: packed_linear_reference
  helpers: [packed_linear_backward]
  autocast: [x, bias]
  bytes: x + codes + scales + offsets + bias + residual + y
  flops: 2 * N * O * H
  workload_defaults: {dims: {N: 1, G: 64}, dtypes: [bfloat16]}
  workloads:
    - {label: int4-o, dims: &o {O: 4096, H: 4096}}
    - {label: int4-up, dims: &up {O: 14336, H: 4096}}
    - {label: int4-down, dims: &down {O: 4096, H: 14336}}
    - {label: int4-head, dims: &head {O: 151936, H: 4096}, only: gpu}
    - {label: q4-k-o, dims: {<<: *o, G: 32}, dtypes: &gguf [{T: bfloat16, S: float16}]}
    - {label: q4-k-up, dims: {<<: *up, G: 32}, dtypes: *gguf, only: gpu}
    - {label: q4-k-down, dims: {<<: *down, G: 32}, dtypes: *gguf, only: gpu}
    - {label: q4-k-head, dims: {<<: *head, G: 32}, dtypes: *gguf, only: gpu}
    - {label: q6-k-o, dims: {<<: *o, G: 16}, dtypes: *gguf, params: &q6 {bits: 6, kind: symmetric}}
    - {label: q6-k-up, dims: {<<: *up, G: 16}, dtypes: *gguf, params: *q6, only: gpu}
    - {label: q6-k-down, dims: {<<: *down, G: 16}, dtypes: *gguf, params: *q6, only: gpu}
    - {label: q6-k-head, dims: {<<: *head, G: 16}, dtypes: *gguf, params: *q6, only: gpu}
    - {label: q8-0-o, dims: {<<: *o, G: 32}, dtypes: *gguf, params: &q8 {bits: 8, kind: symmetric}}
    - {label: q8-0-up, dims: {<<: *up, G: 32}, dtypes: *gguf, params: *q8, only: gpu}
    - {label: q8-0-down, dims: {<<: *down, G: 32}, dtypes: *gguf, params: *q8, only: gpu}
    - {label: q8-0-head, dims: {<<: *head, G: 32}, dtypes: *gguf, params: *q8, only: gpu}
    - {label: mxfp4-o, dims: {<<: *o, G: 32}, params: {kind: mxfp4}}
    - {label: mxfp4-up, dims: {<<: *up, G: 32}, params: {kind: mxfp4}, only: gpu}
    - {label: mxfp4-down, dims: {<<: *down, G: 32}, params: {kind: mxfp4}, only: gpu}
    - {label: mxfp4-head, dims: {<<: *head, G: 32}, params: {kind: mxfp4}, only: gpu}
    - {label: smollm2-head, dims: {O: 49152, H: 576}, only: cpu}
    - {label: 8-tokens-up, dims: {<<: *up, N: 8}}
    - {label: 32-tokens-up, dims: {<<: *up, N: 32}}
    - {label: 2048-tokens-up, dims: {<<: *up, N: 2048}, only: gpu}

packed_multi_linear:
  like: packed_linear
  dims:
    N: {edges: [1, 0, 2, 5, 8, 9, 33]}
    O: {}
    H: {}
    G: {}
  inputs:
    factor: null
    bias: null
    residual: null
    codes: {count: 3}
    scales: {count: 3}
    offsets: {count: 3}
    factors: {<<: *factor, count: 3}
    biases: {shape: [O], dtype: T, optional: true, count: 3}
    norm_weight: &norm {shape: [H], dtype: W, optional: true, values: [0.25, 2]}
  params:
    eps: {default: 1.0e-6, tries: [0.01]}
    weight_offset: {default: 0.0, tries: [1.0]}
  outputs:
    y: {dtype: T, count: 3}
  rules: [*widths, *tables, *groups, {holds: eps >= 0, broken_by: {eps: -1.0}}]
  reference: packed_multi_linear_reference
  helpers: []
  autocast: [x, biases]
  bytes: x + codes + scales + offsets + biases + norm_weight + y
  flops: 6 * N * O * H
  workload_defaults: {present: [norm_weight]}
  workloads:
    # As many rows in all as q, k and v have, which are 4096, 1024 and 1024.
    - {label: qwen3-8b-qkv, dims: {O: 2048, H: 4096}}

packed_gated_linear:
  like: packed_multi_linear
  inputs:
    biases: null
    codes: {count: 2}
    scales: {count: 2}
    offsets: {count: 2}
    factors: {count: 2}
    norm_weight: {}
  params:
    activation: {default: silu, choices: [silu, gelu, gelu_tanh, clamped_silu]}
    alpha: {default: 1.702, tries: [1.0]}
    limit: {default: 7.0, tries: [0.5]}
  outputs:
    y: {count: null}
  reference: packed_gated_linear_reference
  autocast: [x]
  bytes: x + codes + scales + offsets + norm_weight + y
  flops: 4 * N * O * H
  workloads:
    - {label: qwen3-8b-mlp, dims: {O: 12288, H: 4096}}

packed_moe_gate_up:
  like: packed_gated_linear
  dims:
    N: {edges: [0, 1, 3, 9], cap: 2}
    K: {edges: [0, 1, 3], cap: 3}
    E: {edges: [1, 5], cap: 5}
    O: {edges: [1, 3, 9, 25], cap: 9}
    H: {edges: [32, 96, 128, 576, 2176]}
    G: {}
  inputs:
    factors: null
    ids: &ids {shape: [N, K], dtype: I, dtypes: [int64, int32], values: [0, E]}
    codes: {shape: [E, 2 * O, H * bits // 32], count: null}
    scales: {shape: [E, 2 * O, H // G], count: null}
    offsets: {shape: [E, 2 * O, H // G], count: null}
    factor: {<<: *factor, shape: [E]}
    norm_weight: {}
    bias: {shape: [E, 2 * O], dtype: T, optional: true}
  params:
    interleaved: {default: false, choices: [false, true]}
  autocast: [x, bias]
  outputs:
    y: {shape: [N, K, O]}
  reference: packed_moe_gate_up_reference
  helpers: [packed_moe_products, packed_moe_products_backward]
  bytes: x + (codes + scales + offsets) // E * N * K + y
  flops: 4 * N * K * O * H
  workloads:
    - {label: qwen3-30b-decode, dims: {K: 8, E: 128, O: 768, H: 2048}}

packed_moe_down:
  like: packed_linear
  dims:
    N: {edges: [0, 1, 3, 9], cap: 2}
    K: {edges: [0, 1, 3], cap: 3}
    E: {edges: [1, 5], cap: 5}
    O: {edges: [1, 4, 9, 49]}
    F: {edges: [128, 640], cap: 128}
    H: {edges: [32, 96, 128, 576, 2176]}
    G: {}
  inputs:
    x: null
    hidden: {shape: [N, K, H], dtype: T}
    ids: *ids
    weights: {shape: [N, K], dtype: T, values: [0, 1]}
    codes: {shape: [E, O, H * bits // 32]}
    scales: {shape: [E, O, H // G]}
    offsets: {shape: [E, O, H // G]}
    factor: {shape: [E]}
    residual: {}
    shared_hidden: {shape: [N, F], dtype: T, optional: true}
    shared_codes: {<<: *codes, shape: [O, F * bits // 32], optional: true, when: shared_hidden}
    shared_scales: {<<: *scales, shape: [O, F // G], optional: true, when: shared_hidden}
    shared_offsets: {<<: *offsets, shape: [O, F // G], when: shared_hidden and kind == 'affine'}
    shared_factor: {<<: *factor, when: shared_hidden and factor}
    shared_gate: {shape: [N, 1], dtype: T, optional: true}
    bias: {shape: [E, O]}
  rules: [*widths, *tables, *groups, {holds: shared_hidden or not shared_gate, broken_by: {shared_hidden: false}}]
  reference: packed_moe_down_reference
  helpers: [packed_moe_products, packed_moe_products_backward]
  autocast: [hidden, shared_hidden, bias]
  bytes: hidden + (codes + scales + offsets) // E * N * K + residual + shared_codes + y
  flops: 2 * N * O * (K * H + F * shared_hidden)
  workloads:
    - {label: qwen3-30b-decode, dims: {K: 8, E: 128, O: 2048, F: 128, H: 768}, present: [residual]}
    - label: qwen3-next-decode
      dims: {K: 10, E: 512, O: 2048, F: 512, H: 512}
      present: [residual, shared_hidden, shared_gate]

packed_linear_cross_entropy:
  like: packed_linear
  dims:
    N: {edges: [0, 1, 3, 300], cap: 5}
    O: {edges: [1, 3, 65, 1031], cap: 300}
    H: {edges: [32, 128], cap: 128}
    G: {}
  independent: null
  inputs:
    x: null
    residual: null
    hidden: {shape: [N, H], dtype: T}
    target: {shape: [N], dtype: I, dtypes: [int64, int32], values: [0, O]}
    codes: {}
    scales: {}
    offsets: {}
    factor: {}
    class_weight: {shape: [O], dtype: float32, values: [0.25, 2], optional: true, gradient: false}
    bias: {}
  params:
    ignore_index: {default: -100, tries: [0]}
    reduction: {default: mean, choices: [mean, sum, none]}
    label_smoothing: {default: 0.0, tries: [0.1]}
    softcap: {default: null, tries: [1.5]}
    z_loss: {default: 0.0, tries: [0.05]}
  outputs:
    y: null
    loss: {shape: ["N if reduction == 'none' else None"], dtype: float32}
  reference: packed_linear_cross_entropy_reference
  helpers: [packed_linear_cross_entropy_forward, packed_linear_cross_entropy_backward]
  autocast: [hidden, bias]
  one_launch: false
  bytes: hidden + codes + scales + offsets + target + loss
  flops: 2 * N * O * H
  workloads:
    - {label: qwen3-8b-train-2k, dims: {N: 2048, O: 151936, H: 4096}, only: gpu, backward: true}

packed_linear_log_probs:
  like: packed_linear_cross_entropy
  inputs:
    class_weight: null
  params:
    reduction: null
    label_smoothing: null
    z_loss: null
    temperature: {default: 1.0, tries: [0.7]}
  outputs:
    loss: null
    log_probs: {shape: [N], dtype: float32}
    entropy: {shape: [N], dtype: float32}
  reference: packed_linear_log_probs_reference
  bytes: hidden + codes + scales + offsets + target + log_probs + entropy
