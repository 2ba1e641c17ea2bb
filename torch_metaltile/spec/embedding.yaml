# Looking up rows of a table. docs/manifest.md describes the fields.
embedding_gather:
  dims:
    N: {edges: [0, 1, 3, 37], cap: 5}
    V: {edges: [1, 7, 50], cap: 50}
    H: {edges: widths}
  independent: N
  inputs:
    table: {shape: [V, H], dtype: T}
    ids: {shape: [N], dtype: I, dtypes: [int64, int32, uint32], values: [0, V]}
  params:
    out_dtype: {default: float32, choices: [float32, float16, bfloat16]}
    scale: {default: 1.0, tries: [11.25]}
  outputs:
    y: {shape: [N, H], dtype: out_dtype}
  selects: {out_dtype: floats}
  reference: embedding_gather_reference
  eager: embedding_gather_eager
  tolerance: {kind: rounded}
  helpers: [embedding_backward]
  bytes: table // V * N + ids + y
  flops: N * H
  workloads:
    - {label: qwen3-decode, dims: {N: 1, V: 151936, H: 2048}, only: gpu, dtypes: [bfloat16]}
    - {label: smollm2-8k, dims: {N: 8192, V: 49152, H: 576}, only: cpu, dtypes: floats}
    - {label: qwen3-8b-8k, dims: {N: 8192, V: 151936, H: 4096}, dtypes: floats}
