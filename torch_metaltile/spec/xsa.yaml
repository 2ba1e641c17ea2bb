# The projection of exclusive self-attention. docs/manifest.md describes the fields.
xsa_project:
  dims:
    B: {edges: [0, 1, 2], cap: 2}
    S: {edges: [1, 3, 9], cap: 3}
    QH: {edges: [1, 4, 6], cap: 4}
    KH: {edges: [1, 2, 4], cap: 2}
    D: {edges: [7, 8, 33, 64, 256, 1031, 4104]}
  independent: S
  inputs:
    y: {shape: [B, QH, S, D], dtype: T}
    v: {shape: [B, KH, S, D], dtype: T}
    strength: {shape: [QH], dtype: W, optional: true, values: [0, 1.5]}
  params:
    eps: {default: 1.0e-6, tries: [4.0]}
  outputs:
    out: {shape: [B, QH, S, D], dtype: T}
  rules:
    - {holds: QH % KH == 0, broken_by: {QH: 4, KH: 3}}
    - {holds: eps >= 0, broken_by: {eps: -1.0}}
  selects: {KH: [2, 4]}
  reference: xsa_project_reference
  tolerance: {kind: like_eager}
  helpers: [xsa_project_backward]
  bytes: y + v + strength + out
  flops: 6 * B * QH * S * D
  workloads:
    - {label: 8x1024x64, dims: {B: 1, QH: 8, KH: 8, S: 1024, D: 64}, only: cpu, dtypes: [bfloat16, float32]}
    - {label: 4x32x2048x256, dims: {B: 4, QH: 32, KH: 32, S: 2048, D: 256}, only: gpu, dtypes: floats}
    - {label: 2x32x1024x256, dims: {B: 2, QH: 32, KH: 32, S: 1024, D: 256}, only: gpu, dtypes: [bfloat16]}
    - {label: 8x32x4096x64, dims: {B: 8, QH: 32, KH: 32, S: 4096, D: 64}, only: gpu, dtypes: [bfloat16]}
