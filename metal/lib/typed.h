// Buffers whose element type is given at run time. The packed kernels take their activations so:
// they read few of them beside the weights, and have many formats to be compiled for.
#pragma once
#include "matvec.h"

// A pointer to float, half or bfloat.
template <typename Pointer>
struct Typed {
  Pointer bytes;
  uint kind; // a ScalarKind
};

typedef Typed<device const AnyFloat*> Floats;
typedef Typed<device AnyFloat*> Results;

template <typename Pointer>
INLINE Typed<Pointer> operator+(Typed<Pointer> p, int64_t elements) {
  p.bytes += elements * (p.kind == SCALAR_FLOAT ? 4 : 2);
  return p;
}

// Runs `statement` with `at` as the pointer of the true type.
#define AS_TYPED(at, qualifier, p, statement)                            \
  if (p.kind == SCALAR_BFLOAT) {                                         \
    qualifier bfloat* at = reinterpret_cast<qualifier bfloat*>(p.bytes); \
    statement;                                                           \
  } else if (p.kind == SCALAR_HALF) {                                    \
    qualifier half* at = reinterpret_cast<qualifier half*>(p.bytes);     \
    statement;                                                           \
  } else {                                                               \
    qualifier float* at = reinterpret_cast<qualifier float*>(p.bytes);   \
    statement;                                                           \
  }

// A GPU's is a sum, which has no branch to wait at.
INLINE real load_piece(Floats p, Piece piece, bool present) {
  if (SIMD_WIDTH > 1) return splat(load_any(p.bytes, present ? p.kind : uint(SCALAR_ON_HOST), 0));
  real x = splat(0.0f);
  if (present) {
    AS_TYPED(at, device const, p, x = load_piece(at, piece, true))
  }
  return x;
}

INLINE void store_piece(Results p, Piece piece, real x) {
  AS_TYPED(at, device, p, store_piece(at, piece, x))
}

// Ids of 4 or 8 bytes.
struct Ids {
  device const int* words;
  uint bytes;
};

INLINE int64_t id_at(Ids ids, uint64_t i) {
  return ids.bytes == 8 ? reinterpret_cast<device const int64_t*>(ids.words)[i]
                        : int64_t(ids.words[i]);
}
