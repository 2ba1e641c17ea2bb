# RMS norms. docs/manifest.md describes the fields.
rms_norm:
  dims:
    N: {edges: [0, 1, 3, 37], cap: 3}
    H: {edges: widths}
  independent: N
  inputs:
    x: {shape: [N, H], dtype: T}
    weight: {shape: [H], dtype: W, optional: true, values: [0.25, 2]}
  params:
    eps: {default: 1.0e-6, tries: [0.01]}
    weight_offset: {default: 0.0, tries: [1.0]}
    rounding: {default: once, choices: [once, gemma, llama]}
    out_dtype: {default: null, choices: [null, float32, float16, bfloat16]}
  outputs:
    normed: {shape: [N, H], dtype: out_dtype or T}
  rules:
    - {holds: eps >= 0, broken_by: {eps: -1.0}}
  selects: {out_dtype: floats}
  reference: rms_norm_reference
  tolerance: {kind: rounded, roundings: {T: rounding == 'llama'}}
  helpers: [rms_norm_backward]
  bytes: x + weight + normed
  flops: 4 * N * H
  workload_defaults: {present: [weight], params: {rounding: llama}}
  workloads:
    - {label: moe-decode, dims: {N: 1, H: 2048}, dtypes: [bfloat16]}
    - {label: moe-prefill, dims: {N: 512, H: 2048}, dtypes: [bfloat16]}
    - {label: llama-8b-512, dims: {N: 512, H: 4096}, only: cpu, dtypes: floats}
    - {label: odd-512, dims: {N: 511, H: 4095}, only: cpu, dtypes: [bfloat16]}
    - {label: llama-8b-5k, dims: {N: 5120, H: 4096}, only: cpu, dtypes: [bfloat16]}
    - {label: llama-8b-16k, dims: {N: 16384, H: 4096}, only: gpu, dtypes: floats}
    - {label: odd-16k, dims: {N: 16383, H: 4095}, only: gpu, dtypes: [bfloat16]}
    - {label: llama-8b-160k, dims: {N: 163840, H: 4096}, only: gpu, dtypes: [bfloat16]}
    - {label: qwen3-heads, dims: {N: 524288, H: 128}, only: gpu, dtypes: [bfloat16]}
    - {label: train-16k, dims: {N: 16384, H: 4096}, only: gpu, dtypes: [bfloat16], backward: true}
    - {label: train-512, dims: {N: 512, H: 4096}, only: cpu, dtypes: [bfloat16], backward: true}

add_rms_norm:
  like: rms_norm
  inputs:
    x: null
    a: {shape: [N, H], dtype: T}
    b: {shape: [N, H], dtype: B}
    weight: {}
  outputs:
    residual: {shape: [N, H], dtype: "promote(T, B)"}
    normed: {dtype: "out_dtype or promote(T, B)"}
  reference: add_rms_norm_reference
  tolerance:
    roundings: {T: null, "promote(T, B)": rounding == 'llama'}
    exact_inputs: with_sum_rounded
  bytes: a + b + weight + residual + normed
  flops: 5 * N * H

add_rms_norm_f16norm:
  like: add_rms_norm
  inputs:
    a: {dtype: float32}
    b: {dtype: float32}
    weight: {optional: false}
  params: {weight_offset: null, rounding: null, out_dtype: null}
  outputs:
    residual: {dtype: float32}
    normed: {dtype: float16}
  selects: null
  reference: add_rms_norm_f16norm_reference
  tolerance: {roundings: null}
  workload_defaults: null
  workloads:
    - {label: moe-decode, dims: {N: 1, H: 2048}, dtypes: [float32]}
    - {label: moe-prefill, dims: {N: 512, H: 2048}, dtypes: [float32]}
    - {label: llama-8b-512, dims: {N: 512, H: 4096}, only: cpu, dtypes: [float32]}
    - {label: odd-512, dims: {N: 511, H: 4095}, only: cpu, dtypes: [float32]}
    - {label: llama-8b-5k, dims: {N: 5120, H: 4096}, only: cpu, dtypes: [float32]}
    - {label: llama-8b-16k, dims: {N: 16384, H: 4096}, only: gpu, dtypes: [float32]}
    - {label: odd-16k, dims: {N: 16383, H: 4095}, only: gpu, dtypes: [float32]}
    - {label: llama-8b-160k, dims: {N: 163840, H: 4096}, only: gpu, dtypes: [float32]}
