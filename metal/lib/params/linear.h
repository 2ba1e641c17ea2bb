#pragma once
#include "params/gate.h"
#include "params/norm.h"
#include "params/weights.h"

// A team takes this many rows of dense weights at once, which share its loads of the input.
#define TEAM_ROWS 4
// Elements of each row for a thread, where a team's size follows from the width.
#define MATVEC_ELEMENTS 32
// The largest team on packed weights. NVIDIA's compiler keeps to the registers that let three
// threadgroups share a multiprocessor only if they are this small.
#define PACKED_TEAM_THREADS 128
// Up to this many tokens take one launch, with their norm.
#define MOST_TOKENS 8
// More tokens than this go to torch's matrix product on every device.
#define MOST_ROWS 32
// A matrix-vector kernel multiplies each weight that it loads by up to this many tokens.
#define MOST_TOKENS_AT_ONCE 4
#define MOST_MATRICES 3
// On matrix tiles, a threadgroup takes up to this many rows of weights. With as many as there can
// be tokens, it reads no more of the tokens from the cache than of the weights from memory.
#define STRIP_ROWS 32
// The tokens of one matrix tile.
#define GROUP_TOKENS 8

enum Activation { ACTIVATION_SILU, ACTIVATION_GELU, ACTIVATION_GELU_TANH, ACTIVATION_CLAMPED_SILU };

struct Gating {
  uint32_t activation;
  Clamp clamp;
};

// The vectors that a matrix multiplies, and the norm that they go through first.
struct Vectors {
  int64_t stride;
  uint32_t count;
  uint32_t normalise;
  NormOptions norm;
};

// What the packed kernels are told at run time, and the dense ones by their template arguments.
struct Types {
  Packing packing;
  uint32_t x; // a ScalarKind, as are the next three
  uint32_t norm_weight;
  uint32_t residual;
  uint32_t y;
};

struct WeightMatrix {
  WeightLayout layout;
  uint32_t rows;
  uint32_t first_block; // counted over all the matrices
  uint32_t has_bias;
  uint32_t unused;
};

struct LinearParams {
  Rows blocks; // one for every `block_rows` rows of a matrix
  Vectors x;
  WeightMatrix matrices[MOST_MATRICES];
  Operand residual;
  Types types;
  uint32_t block_rows;
  uint32_t unused;
};

struct GatedLinearParams {
  Rows blocks; // one for every `block_rows` rows of both gate and up
  Vectors x;
  WeightLayout gate;
  WeightLayout up;
  Types types;
  uint32_t rows;
  Gating gating;
  uint32_t block_rows;
  uint32_t unused;
};
