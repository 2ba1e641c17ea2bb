# Layer norms. docs/manifest.md describes the fields.
layer_norm:
  dims:
    N: {edges: [0, 1, 3], cap: 2}
    S: {edges: [0, 1, 3, 37], cap: 3}
    # A modulation is for all rows (0), for each of the N (1), or for each token (2).
    M: {edges: [0, 1, 2]}
    H: {edges: widths, cap: 264}
  independent: S
  inputs:
    x: {shape: [N, S, H], dtype: T}
    weight: {shape: [H], dtype: W, optional: true, values: [0.25, 2]}
    bias: {shape: [H], dtype: W, optional: true}
    scale: &modulation
      {shape: [N if M else None, (S if M == 2 else 1) if M else None, H], dtype: W, optional: true}
    shift: *modulation
  params:
    eps: {default: 1.0e-5, tries: [0.01]}
    out_dtype: {default: null, choices: [null, float32, float16, bfloat16]}
  outputs:
    normed: {shape: [N, S, H], dtype: out_dtype or T}
  rules:
    - {holds: eps >= 0, broken_by: {eps: -1.0}}
  selects: {out_dtype: floats}
  reference: layer_norm_reference
  eager: layer_norm_eager
  tolerance: {kind: rounded, terms: layer_norm_terms}
  helpers: [layer_norm_backward]
  bytes: x + weight + bias + scale + shift + normed
  flops: 8 * N * S * H
  workload_defaults: {present: [weight, bias], dtypes: [bfloat16]}
  workloads:
    - {label: gpt2-decode, dims: {N: 1, S: 1, M: 1, H: 768}, dtypes: [bfloat16, float32]}
    - {label: gpt2-512, dims: {N: 1, S: 512, M: 1, H: 768}, dtypes: [bfloat16, float32]}
    - {label: gpt2-train-512, dims: {N: 1, S: 512, M: 1, H: 768}, dtypes: [bfloat16, float32], backward: true}
    - {label: gpt2-16k, dims: {N: 16, S: 1024, M: 1, H: 768}, only: gpu, dtypes: [bfloat16, float32]}
    - {label: gpt2-train-16k, dims: {N: 16, S: 1024, M: 1, H: 768}, only: gpu, dtypes: [bfloat16, float32], backward: true}
    - {label: flux-512, dims: {N: 2, S: 256, M: 1, H: 3072}, only: cpu, present: [scale, shift]}
    - {label: flux-16k, dims: {N: 4, S: 4096, M: 1, H: 3072}, only: gpu, present: [scale, shift]}

add_layer_norm:
  like: layer_norm
  inputs:
    x: null
    a: {shape: [N, S, H], dtype: T}
    b: {shape: [N, S, H], dtype: B}
    weight: {}
    bias: {}
    scale: {}
    shift: {}
    gate: {shape: [N if M else None, (S if M == 2 else 1) if M else None, H], dtype: B, optional: true}
  outputs:
    residual: {shape: [N, S, H], dtype: "promote(T, B)"}
    normed: {dtype: "out_dtype or promote(T, B)"}
  reference: add_layer_norm_reference
  eager: add_layer_norm_eager
  tolerance: {terms: add_layer_norm_terms, exact_inputs: with_residual_rounded}
  bytes: a + b + weight + bias + scale + shift + gate + residual + normed
  flops: 10 * N * S * H
  workload_defaults: {present: [scale, shift, gate]}
  workloads:
    - {label: dit-xl-256, dims: {N: 1, S: 256, M: 1, H: 1152}}
    - {label: flux-512, dims: {N: 2, S: 256, M: 1, H: 3072}, only: cpu}
    - {label: flux-train-512, dims: {N: 2, S: 256, M: 1, H: 3072}, only: cpu, backward: true}
    - {label: flux-16k, dims: {N: 4, S: 4096, M: 1, H: 3072}, only: gpu}
    - {label: flux-train-16k, dims: {N: 4, S: 4096, M: 1, H: 3072}, only: gpu, backward: true}
