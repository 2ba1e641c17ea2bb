# Rotary position embeddings. docs/manifest.md describes the fields.
rope:
  dims:
    B: {edges: [0, 1, 2], cap: 2}
    S: {edges: [1, 3, 9], cap: 3}
    QH: {edges: [1, 4], cap: 4}
    KH: {edges: [0, 1, 2], cap: 2}
    R: {edges: [0, 2, 6, 16, 64, 128]}
    D: {edges: [2, 7, 16, 64, 128, 136, 1040]}
  independent: S
  inputs:
    q: {shape: [B, QH, S, D], dtype: T, order: [0, 2, 1, 3]}
    k: {shape: [B, KH, S, D], dtype: T, order: [0, 2, 1, 3]}
    cos: {shape: [1, S, R // 2 if half_tables else R], dtype: C, values: [-1, 1]}
    sin: {shape: [1, S, R // 2 if half_tables else R], dtype: C, values: [-1, 1]}
  params:
    interleaved: {default: false, choices: [false, true]}
    half_tables: {default: false, choices: [false, true]}
    out_dtype: {default: null, choices: [null, float32, float16, bfloat16]}
  outputs:
    q_out: {shape: [B, QH, S, D], dtype: "out_dtype or promote(T, C)"}
    k_out: {shape: [B, KH, S, D], dtype: "out_dtype or promote(T, C)"}
  rules:
    - {holds: R % 2 == 0, broken_by: {R: 3}}
    - {holds: R <= D, broken_by: {R: 2048}}
  selects: {out_dtype: [null, float16, bfloat16], interleaved: [false, true]}
  reference: rope_reference
  tolerance: {kind: rounded, terms: rope_terms}
  helpers: [rope_backward]
  bytes: q + k + cos + sin + q_out + k_out
  flops: 3 * B * (QH + KH) * S * R
  workloads:
    - {label: moe-decode, dims: {B: 1, S: 1, QH: 32, KH: 4, R: 128, D: 128}, dtypes: [bfloat16]}
    - {label: moe-prefill, dims: {B: 1, S: 512, QH: 32, KH: 4, R: 128, D: 128}, dtypes: [bfloat16]}
    - {label: qwen3-0.6b-16k, dims: {B: 8, S: 2048, QH: 16, KH: 8, R: 128, D: 128}, only: gpu, dtypes: floats}
    - {label: qwen3-next-16k, dims: {B: 8, S: 2048, QH: 16, KH: 2, R: 64, D: 256}, only: gpu, dtypes: [bfloat16]}
    - {label: glm4-16k, dims: {B: 8, S: 2048, QH: 32, KH: 2, R: 64, D: 128}, params: {interleaved: true, half_tables: true}, only: gpu, dtypes: [bfloat16]}

qk_norm_rope:
  like: rope
  inputs:
    q_weight: {shape: [D], dtype: W, values: [0.25, 2], nullable: true}
    k_weight: {shape: [D], dtype: W, values: [0.25, 2], nullable: true}
    cos: {}
    sin: {}
  params:
    eps: {default: 1.0e-6, tries: [0.01]}
    weight_offset: {default: 0.0, tries: [1.0]}
    rounding: {default: once, choices: [once, gemma, llama]}
  rules:
    - {holds: R % 2 == 0, broken_by: {R: 3}}
    - {holds: R <= D, broken_by: {R: 2048}}
    - {holds: eps >= 0, broken_by: {eps: -1.0}}
  selects: {interleaved: [false]}
  reference: qk_norm_rope_reference
  tolerance: {terms: qk_norm_rope_terms, roundings: {T: rounding == 'llama', "promote(T, C)": 1}}
  helpers: [rope_backward, rms_norm_backward]
  flops: B * (QH + KH) * S * (3 * R + 4 * D)
  workload_defaults: {params: {rounding: llama}}

rope_angles:
  dims:
    B: {edges: [0, 1, 2], cap: 2}
    S: {edges: [1, 3, 9], cap: 3}
    F: {edges: [0, 1, 3, 8, 20, 64, 1032]}
  independent: S
  inputs:
    positions: {shape: [B, S], dtype: int64, values: [-8, 4000000], gradient: false}
    inv_freq: {shape: [F], dtype: T, values: [0, 1], gradient: false}
  params:
    scale: {default: 1.0, tries: [1.25]}
    out_dtype: {default: float32, choices: [float32, float16, bfloat16]}
  outputs:
    cos: {shape: [B, S, 2 * F], dtype: out_dtype}
    sin: {shape: [B, S, 2 * F], dtype: out_dtype}
  selects: {out_dtype: floats}
  reference: rope_angles_reference
  tolerance: {kind: unary}
  bytes: positions + inv_freq + cos + sin
  flops: 5 * B * S * F
  workloads:
    - {label: qwen3-decode, dims: {B: 1, S: 1, F: 64}, params: {out_dtype: bfloat16}, dtypes: [float32]}
