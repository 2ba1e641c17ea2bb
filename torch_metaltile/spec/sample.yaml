# Choosing the next token. docs/manifest.md describes the fields.
filter_logits:
  dims:
    B: {edges: [0, 1, 3], cap: 2}
    M: {edges: [0, 1, 3]}
    V: {edges: [1, 2, 9, 255, 256, 257, 1031, 2312], cap: 1024}
  independent: B
  inputs:
    logits: {shape: [B, V], dtype: T, gradient: false}
    seen: {shape: [B, V], dtype: bool, optional: true, values: [0, 2], gradient: false}
    banned: {shape: [M], dtype: int64, optional: true, values: [1, V + 2], gradient: false}
  params:
    penalty: {default: 1.0, tries: [1.337]}
    temperature: {default: 1.0, tries: [0.3, 2.0]}
    top_k: {default: 0, tries: [1, 3, 50]}
    top_p: {default: 1.0, tries: [0.0, 0.317, 0.913]}
    min_p: {default: 0.0, tries: [0.05, 1.0]}
  outputs:
    scores: {shape: [B, V], dtype: float32}
  rules:
    - {holds: V > 0, broken_by: {V: 0}}
    - {holds: penalty > 0, broken_by: {penalty: 0.0}}
    - {holds: temperature > 0, broken_by: {temperature: 0.0}}
    - {holds: top_k >= 0, broken_by: {top_k: -1}}
    - {holds: 0 <= top_p <= 1, broken_by: {top_p: 1.5}}
    - {holds: 0 <= min_p <= 1, broken_by: {min_p: -0.5}}
  reference: filter_logits_reference
  tolerance: {kind: unary}
  one_launch: false
  bytes: logits + seen + scores
  flops: 4 * B * V
  workloads:
    - label: qwen3-sampling
      dims: {B: 1, M: 2, V: 151936}
      dtypes: [bfloat16]
      present: [seen, banned]
      params: {penalty: 1.05, temperature: 0.6, top_k: 20, top_p: 0.95}

sample:
  like: filter_logits
  inputs:
    noise: {shape: [B, V], dtype: float32, optional: true, values: [0.001, 4], gradient: false}
    seen: {}
    banned: {}
  outputs:
    scores: null
    tokens: {shape: [B], dtype: int64}
  selects: {V: [1024, 300]}
  reference: sample_reference
  tolerance: {kind: equal}
  helpers: [append_token]
  bytes: logits + noise + seen + tokens
  workloads:
    - label: qwen3-sampling
      dims: {B: 1, M: 2, V: 151936}
      dtypes: [bfloat16]
      present: [noise, seen, banned]
      params: {penalty: 1.05, temperature: 0.6, top_k: 20, top_p: 0.95}
    - {label: qwen3-greedy, dims: {B: 1, M: 0, V: 151936}, dtypes: [bfloat16]}
