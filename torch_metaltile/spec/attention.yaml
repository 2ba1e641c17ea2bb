# Attention. docs/manifest.md describes the fields.
attention:
  dims:
    B: {edges: [0, 1, 2], cap: 2}
    QH: {edges: [1, 2, 4], cap: 2}
    KH: {edges: [1, 2], cap: 1}
    S: {edges: [1, 7, 33, 65, 131], cap: 19}
    L: {edges: [0, 1, 9, 32, 65, 131], cap: 19}
    D: {edges: [8, 20, 32, 40, 64, 72, 128, 136, 256]}
  inputs:
    q: {shape: [B, QH, S, D], dtype: T}
    k: {shape: [B, KH, L, D], dtype: T}
    v: {shape: [B, KH, L, D], dtype: T}
    attn_mask:
      {shape: [B, 1, S, L], dtype: M, dtypes: [bool, bfloat16, float32], values: [-1, 2], optional: true, gradient: false}
    sinks: {shape: [QH], dtype: T, optional: true}
  params:
    is_causal: {default: false, choices: [false, true]}
    scale: {default: null, tries: [0.05]}
    route: {default: auto, choices: [auto, torch, fused, fused-1-128, fused-1-256, fused-2-128, fused-2-256]}
    window: {default: null, tries: [5, 40]}
    softcap: {default: null, tries: [1.5]}
  outputs:
    y: {shape: [B, QH, S, D], dtype: T}
  rules:
    - &sharing {holds: QH % KH == 0, broken_by: {QH: 4, KH: 3}}
    - &width {holds: "route == 'auto' or route == 'torch' or D <= 256", broken_by: {route: fused, D: 264}}
    - {holds: window == None or window > 0, broken_by: {window: 0}}
    - {holds: softcap == None or softcap > 0, broken_by: {softcap: 0.0}}
  selects: {M: [bool], D: [64, 128, 256], route: [fused-1-128, fused-2-256]}
  reference: attention_reference
  eager: attention_eager
  tolerance: {kind: like_eager}
  helpers: [attention_forward, attention_backward]
  autocast: [q, k, v, attn_mask]
  bytes: q + k + v + attn_mask + y
  flops: 4 * B * QH * S * D * min(2 * L, 4 * (window or L)) // (4 if is_causal else 2)
  workload_defaults: {params: {route: fused}, only: gpu, dtypes: [bfloat16]}
  workloads:
    - {label: fused-2x32x1024x64, dims: {B: 2, QH: 32, KH: 32, S: 1024, L: 1024, D: 64}}
    - {label: fused-4x32x2048x64, dims: {B: 4, QH: 32, KH: 32, S: 2048, L: 2048, D: 64}}
    - {label: fused-4x32x2048x128, dims: {B: 4, QH: 32, KH: 32, S: 2048, L: 2048, D: 128}}
    - {label: fused-2x32x1024x256, dims: {B: 2, QH: 32, KH: 32, S: 1024, L: 1024, D: 256}}
    - {label: fused-4x32x2048x256, dims: {B: 4, QH: 32, KH: 32, S: 2048, L: 2048, D: 256}}
    - {label: fused-train-llama-1b, dims: {B: 4, QH: 32, KH: 8, S: 2048, L: 2048, D: 64}, params: {is_causal: true}, backward: true}
    - {label: fused-train-qwen3-8b, dims: {B: 4, QH: 32, KH: 8, S: 2048, L: 2048, D: 128}, params: {is_causal: true}, backward: true}
    - {label: fused-train-t2048, dims: {B: 1, QH: 16, KH: 8, S: 2048, L: 2048, D: 128}, params: {is_causal: true}, backward: true}
    - {label: fused-train-t16384, dims: {B: 1, QH: 16, KH: 8, S: 16384, L: 16384, D: 128}, params: {is_causal: true}, backward: true}
    - {label: fused-train-t8192, dims: &t8192 {B: 2, QH: 16, KH: 8, S: 8192, L: 8192, D: 128}, params: {is_causal: true}, backward: true}
    - {label: fused-train-t8192-window512, dims: *t8192, params: {is_causal: true, window: 512}, backward: true}
    - {label: fused-train-gpt-oss, dims: {B: 2, QH: 64, KH: 8, S: 2048, L: 2048, D: 64}, params: {is_causal: true}, present: [sinks], backward: true}
    - {label: fused-train-gemma2-2b, dims: {B: 4, QH: 8, KH: 4, S: 2048, L: 2048, D: 256}, params: {is_causal: true, softcap: 50.0}, backward: true}
    - {label: fused-8x1024x64, dims: {B: 1, QH: 8, KH: 8, S: 1024, L: 1024, D: 64}, only: cpu, dtypes: [bfloat16, float32]}
    - {label: fused-train-8x1024x64, dims: {B: 1, QH: 8, KH: 8, S: 1024, L: 1024, D: 64}, params: {is_causal: true}, backward: true, only: cpu, dtypes: [bfloat16, float32]}

xsa:
  like: attention
  dims: {L: null, D: {}}
  inputs:
    q: {}
    k: {shape: [B, KH, S, D]}
    v: {shape: [B, KH, S, D]}
    attn_mask: null
    sinks: null
  params:
    window: null
    softcap: null
    eps: {default: 1.0e-6, tries: [8.0]}
  rules: [*sharing, *width]
  selects: {M: null, D: [64], route: [fused]}
  autocast: [q, k, v]
  reference: xsa_reference
  eager: xsa_eager
  bytes: q + k + v + y
  flops: 4 * B * QH * S * S * D // (2 if is_causal else 1)
  workload_defaults: {params: {route: auto}}
  workloads:
    - {label: fused-2x32x1024x256, dims: {B: 2, QH: 32, KH: 32, S: 1024, D: 256}, params: {route: fused}}
    - {label: auto-2x32x1024x256, dims: {B: 2, QH: 32, KH: 32, S: 1024, D: 256}}
    - {label: auto-4x32x2048x256, dims: {B: 4, QH: 32, KH: 32, S: 2048, D: 256}}
    - {label: auto-2x32x1024x64, dims: {B: 2, QH: 32, KH: 32, S: 1024, D: 64}}
    - {label: auto-train-qwen3-0.6b, dims: {B: 4, QH: 16, KH: 8, S: 2048, D: 128}, params: {is_causal: true}, backward: true}
    - {label: auto-8x1024x64, dims: {B: 1, QH: 8, KH: 8, S: 1024, D: 64}, only: cpu, dtypes: [bfloat16, float32]}
