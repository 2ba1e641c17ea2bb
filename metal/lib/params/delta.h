#pragma once
#include "layout.h"

// The largest key size.
#define WIDEST_DELTA_KEY 256
// The backward pass keeps a state, and its gradient, for each segment of this many tokens.
#define SEGMENT_TOKENS 128

// A state is shared out by its columns. A GPU's thread holds this many rows of a few columns, and
// a CPU's thread all rows of this many columns.
#define LANE_STATE_ROWS 16
#define CPU_STATE_COLUMNS 32
// The columns of a GPU's thread, and of its threadgroup, in each kernel.
#define SWEEP_THREAD_COLUMNS 2
#define SWEEP_COLUMNS 32
#define ACROSS_THREAD_COLUMNS 4
#define ACROSS_COLUMNS 64
// `delta_across` holds a state transposed, and takes this many value channels at a time.
#define ACROSS_ROWS 128

// The floats that are kept for each token and value head. With q and k normalised and scaled:
enum Gate {
  DECAY,   // e^g
  BETA,    //
  OVERLAP, // <q, k>
  Q_SCALE, // what normalises and scales the given q
  K_SCALE, //
  G_STEP,  // the gradient of the next token's g, minus that of this one's
  GATES = 8
};

// What `delta_sweep` gives. S is the state, and D its gradient; see delta.metal.
enum Sweep {
  SWEEP_OUTPUT,  // from v: o
  SWEEP_REPLAY,  // from v: p, and each segment's first S
  SWEEP_REVERSE, // from do: f, and each segment's last D
};

// Of a tensor [tokens, heads, channels], in which the rows of the batch lie end to end.
struct TokenStrides {
  int64_t token;
  int64_t head;
};

struct DeltaShape {
  uint32_t sequences;
  uint32_t length; // of each, unless they are packed
  uint32_t packed;
  uint32_t heads;   // of values
  uint32_t sharing; // value heads for each head of keys
  uint32_t key_width;
  uint32_t value_width;
  uint32_t parts; // of ACROSS_ROWS value channels
};

struct BoundsParams {
  Operand given;
  uint32_t count;
  uint32_t tokens;
  uint32_t complaint;
  uint32_t first_group;
};

struct GatesParams {
  Rows rows; // [tokens, key heads]
  DeltaShape shape;
  TokenStrides q;
  TokenStrides k;
  RowScalar g;
  RowScalar beta;
};

struct SweepParams {
  DeltaShape shape;
  TokenStrides q;
  TokenStrides k;
  TokenStrides x;
  Operand initial;
  // The tokens of each sequence that this launch takes, and whether an earlier one has left a
  // state.
  uint32_t from;
  uint32_t to;
  uint32_t resumes;
  uint32_t first_group; // of this launch, where the work is cut into several
};

// For the kernels that turn the sweeps' results into gradients.
struct DeltaBackwardParams {
  Rows rows; // [tokens, key heads], in `delta_gradients`
  DeltaShape shape;
  TokenStrides q;
  TokenStrides k;
  TokenStrides v;
  TokenStrides d_o;
  Operand dq;
  Operand dk;
  Operand dv;
  uint32_t first_group;
  uint32_t unused;
};

// Of a tensor [batch, key heads, value heads of each], or one with channels after those.
struct GroupedStrides {
  int64_t batch;
  int64_t head;
  int64_t within;
};

struct StepConvParams {
  DeltaShape shape;
  GroupedStrides q;
  GroupedStrides k;
  GroupedStrides v;
  uint32_t taps;
  uint32_t first_group;
};

struct StepParams {
  DeltaShape shape;
  GroupedStrides z;
  GroupedStrides a;
  GroupedStrides b;
  RowScalar a_log;
  RowScalar dt_bias;
  float eps;
  uint32_t first_group;
};
