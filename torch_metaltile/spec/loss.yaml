# Cross entropy, and log-probabilities. docs/manifest.md describes the fields.
cross_entropy:
  dims:
    N: {edges: [0, 1, 3, 300], cap: 5}
    V: {edges: [1, 3, 8, 17, 64, 65, 1031, 8192, 8203, 20000], cap: 1000}
  inputs:
    logits: {shape: [N, V], dtype: T}
    target: {shape: [N], dtype: I, dtypes: [int64, int32], values: [0, V]}
    class_weight: {shape: [V], dtype: float32, values: [0.25, 2], optional: true, gradient: false}
  params:
    ignore_index: {default: -100, tries: [0]}
    reduction: {default: mean, choices: [mean, sum, none]}
    label_smoothing: {default: 0.0, tries: [0.1]}
    softcap: {default: null, tries: [1.5]}
    z_loss: {default: 0.0, tries: [0.05]}
  outputs:
    loss: {shape: ["N if reduction == 'none' else None"], dtype: float32}
  rules:
    - &classes {holds: V > 0, broken_by: {V: 0}}
    - &cap {holds: softcap == None or softcap > 0, broken_by: {softcap: 0.0}}
    - {holds: label_smoothing >= 0 and label_smoothing <= 1, broken_by: {label_smoothing: 1.5}}
    - {holds: z_loss >= 0, broken_by: {z_loss: -1.0}}
  selects: {N: [8, 5]}
  reference: cross_entropy_reference
  tolerance: {kind: like_eager}
  helpers: [cross_entropy_forward, cross_entropy_backward]
  one_launch: false
  bytes: logits + target + loss
  flops: 4 * N * V
  workloads:
    - {label: smollm2-512, dims: {N: 512, V: 49152}, only: cpu, dtypes: [bfloat16, float32]}
    - {label: qwen3-4k, dims: {N: 4096, V: 151936}, only: gpu, dtypes: floats}
    - {label: gpt2-odd-4k, dims: {N: 4096, V: 50257}, only: gpu, dtypes: [bfloat16]}

linear_cross_entropy:
  like: cross_entropy
  dims:
    H: {edges: [1, 8, 20], cap: 24}
    V: {}
  inputs:
    logits: null
    hidden: {shape: [N, H], dtype: T}
    weight: {shape: [V, H], dtype: T, values: [-0.2, 0.2]}
    target: {}
    class_weight: {}
    bias: {shape: [V], dtype: T, optional: true}
  reference: linear_cross_entropy_reference
  helpers: [linear_cross_entropy_forward, linear_cross_entropy_backward]
  autocast: [hidden, weight, bias]
  bytes: hidden + weight + target + loss
  flops: 2 * N * V * H
  workloads:
    - {label: smollm2-train-512, dims: {N: 512, V: 49152, H: 576}, only: cpu, dtypes: [float32], backward: true}
    - {label: qwen3-0.6b-train-16k, dims: {N: 16384, V: 151936, H: 1024}, only: gpu, dtypes: [bfloat16], backward: true}

linear_log_probs:
  like: linear_cross_entropy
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
  rules: [*classes, *cap, {holds: temperature > 0, broken_by: {temperature: 0.0}}]
  reference: linear_log_probs_reference
  bytes: hidden + weight + target + log_probs + entropy
  workloads:
    - {label: smollm2-train-512, dims: {N: 512, V: 49152, H: 576}, only: cpu, dtypes: [float32], backward: true}
    - {label: qwen3-1.7b-train-8k, dims: {N: 8192, V: 151936, H: 2048}, only: gpu, dtypes: [bfloat16], backward: true}
