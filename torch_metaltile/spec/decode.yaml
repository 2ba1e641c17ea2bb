# Decoding over a cache whose length is on the device. docs/manifest.md describes the fields.
rope_into_cache:
  dims:
    B: {edges: [0, 1, 2], cap: 2}
    S: {edges: [0, 1, 3], cap: 3}
    QH: {edges: [1, 4], cap: 4}
    KH: {edges: [0, 1, 2], cap: 2}
    C: {edges: [1, 3, 8], cap: 5}
    R: {edges: [0, 2, 6, 16, 64, 128]}
    D: {edges: [2, 7, 16, 64, 128, 136, 1040]}
  inputs:
    q: {shape: [B, QH, S, D], dtype: T, order: [0, 2, 1, 3], gradient: false}
    k: {shape: [B, KH, S, D], dtype: T, order: [0, 2, 1, 3], gradient: false}
    v: {shape: [B, KH, S, D], dtype: T, order: [0, 2, 1, 3], gradient: false}
    cos: {shape: [B, S, R // 2 if half_tables else R], dtype: A, values: [-1, 1], gradient: false}
    sin: {shape: [B, S, R // 2 if half_tables else R], dtype: A, values: [-1, 1], gradient: false}
    keys: {shape: [B, KH, C, D], dtype: T, written: true, gradient: false}
    values: {shape: [B, KH, C, D], dtype: T, written: true, gradient: false}
    lengths: {shape: [B], dtype: int64, values: [S, 3 * C], gradient: false}
    q_weight: {shape: [D], dtype: W, values: [0.25, 2], optional: true, gradient: false}
    k_weight: {shape: [D], dtype: W, values: [0.25, 2], optional: true, gradient: false}
  params:
    eps: {default: 1.0e-6, tries: [0.01]}
    weight_offset: {default: 0.0, tries: [1.0]}
    rounding: {default: once, choices: [once, gemma, llama]}
    interleaved: {default: false, choices: [false, true]}
    half_tables: {default: false, choices: [false, true]}
    norm_values: {default: false, choices: [false, true]}
  outputs:
    q_out: {shape: [B, QH, S, D], dtype: T}
  rules:
    - {holds: R % 2 == 0, broken_by: {R: 3}}
    - {holds: R <= D, broken_by: {R: 2048}}
    - {holds: S <= C, broken_by: {S: 6, C: 5}}
    - {holds: q_weight == k_weight, broken_by: {k_weight: false}}
    - {holds: eps >= 0, broken_by: {eps: -1.0}}
  selects: {interleaved: [false, true]}
  reference: rope_into_cache_reference
  tolerance: {kind: rounded, terms: rope_into_cache_terms, roundings: {T: q_weight * (1 + (rounding == 'llama'))}}
  bytes: q + 2 * (k + v) + cos + sin + lengths + q_weight + k_weight + q_out
  flops: B * (QH + KH) * S * (3 * R + 4 * D * q_weight)
  workloads:
    - {label: qwen3-0.6b, dims: {B: 1, S: 1, QH: 16, KH: 8, C: 256, R: 128, D: 128}, present: [q_weight, k_weight], params: {rounding: llama}, dtypes: [bfloat16]}
    - {label: smollm2, dims: {B: 1, S: 1, QH: 9, KH: 3, C: 256, R: 64, D: 64}, only: cpu, dtypes: [bfloat16]}

decode_attention:
  dims:
    B: {edges: [0, 1, 2], cap: 2}
    S: {edges: [1, 3], cap: 2}
    QH: {edges: [1, 2, 6, 8], cap: 6}
    KH: {edges: [1, 2], cap: 1}
    C: {edges: [0, 1, 9, 64, 65, 131], cap: 70}
    D: {edges: [1, 7, 20, 64, 72, 128, 136, 256, 264, 512]}
  independent: B
  inputs:
    q: {shape: [B, QH, S, D], dtype: T, order: [0, 2, 1, 3], gradient: false}
    keys: {shape: [B, KH, C, D], dtype: T, gradient: false}
    values: {shape: [B, KH, C, D], dtype: T, gradient: false}
    # At least C, so that a benchmark reads the whole cache.
    lengths: {shape: [B], dtype: int64, values: [C, 2 * C], gradient: false}
    starts: {shape: [B], dtype: int64, values: [0, C], optional: true, gradient: false}
    sinks: {shape: [QH], dtype: W, optional: true, gradient: false}
  params:
    scale: {default: null, tries: [0.05]}
    window: {default: null, tries: [5, 100]}
    softcap: {default: null, tries: [1.5]}
  outputs:
    y: {shape: [B, QH, S, D], dtype: T}
  rules:
    - {holds: QH % KH == 0, broken_by: {QH: 4, KH: 3}}
    - {holds: D <= 512, broken_by: {D: 520}}
    - {holds: window == None or window > 0, broken_by: {window: 0}}
    - {holds: softcap == None or softcap > 0, broken_by: {softcap: 0.0}}
  selects: {W: [float32], D: [64, 128, 256, 512]}
  one_launch: false
  reference: decode_attention_reference
  eager: decode_attention_eager
  tolerance: {kind: like_eager}
  bytes: q + keys + values + y
  flops: 4 * B * QH * S * C * D
  workload_defaults: {dtypes: [bfloat16]}
  workloads:
    - {label: qwen3-0.6b-256, dims: {B: 1, S: 1, QH: 16, KH: 8, C: 256, D: 128}}
    - {label: qwen3-8b-32k, dims: {B: 1, S: 1, QH: 32, KH: 8, C: 32768, D: 128}, only: gpu}
    - {label: smollm2-2k, dims: {B: 1, S: 1, QH: 9, KH: 3, C: 2048, D: 64}, only: cpu, dtypes: [bfloat16, float32]}
