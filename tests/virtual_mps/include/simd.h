// Barriers, SIMD-group functions and simdgroup_matrix.
#pragma once

#define SIM_LINE int line = __builtin_LINE()

namespace sim {

template <typename T>
struct Gathered {
  T operator[](unsigned lane) const {
    if (lane >= LANES) fail("a shuffle from a lane that does not exist");
    return *reinterpret_cast<const T*>(offers[lane].bytes);
  }
  const Offer* offers;
};

template <typename T>
Gathered<T> gather(T mine, int line) {
  static_assert(sizeof(T) <= EXCHANGED_BYTES);
  Offer offer = {};
  __builtin_memcpy(offer.bytes, &mine, sizeof mine);
  return {exchange(line, offer)};
}

// A lane owns two neighbours in one row of an 8 x 8 matrix. With lane bits b0 to b4, they are in
// row 4 b4 + 2 b2 + b1, from column 4 b3 + 2 b0.
inline unsigned row_of(unsigned lane) {
  return (lane >> 2 & 4) | (lane >> 1 & 3);
}
inline unsigned column_of(unsigned lane) {
  return (lane >> 1 & 4) | (lane << 1 & 2);
}
inline unsigned owner_of(unsigned row, unsigned column) {
  return (row & 4) << 2 | (column & 4) << 1 | (row & 3) << 1 | (column & 2) >> 1;
}

} // namespace sim

namespace metal {

enum class mem_flags { mem_none, mem_device, mem_threadgroup };
inline mem_flags operator|(mem_flags a, mem_flags b) {
  return mem_flags(int(a) | int(b));
}

inline void threadgroup_barrier(mem_flags, SIM_LINE) {
  sim::barrier(line);
}
inline void simdgroup_barrier(mem_flags, SIM_LINE) {
  sim::gather(0, line);
}

template <typename T>
T simd_shuffle(T x, ushort lane, SIM_LINE) {
  return sim::gather(x, line)[lane];
}
template <typename T>
T simd_shuffle_xor(T x, ushort mask, SIM_LINE) {
  return sim::gather(x, line)[sim::lane() ^ mask];
}
template <typename T>
T simd_sum(T x, SIM_LINE) {
  const auto all = sim::gather(x, line);
  T sum = all[0];
  for (unsigned lane = 1; lane < sim::LANES; ++lane) sum += all[lane];
  return sum;
}

template <typename T, int Columns = 8, int Rows = 8>
struct simdgroup_matrix {
  static_assert(Columns == 8 && Rows == 8);
  struct Elements {
    T& operator[](int i) {
      if (i != 0 && i != 1) sim::fail("a lane owns only elements 0 and 1 of a matrix");
      return owned[i];
    }
    T owned[2];
  };
  simdgroup_matrix() = default;
  explicit simdgroup_matrix(T diagonal) {
    for (unsigned i = 0; i < 2; ++i) {
      const bool on = sim::row_of(sim::lane()) == sim::column_of(sim::lane()) + i;
      elements.owned[i] = on ? diagonal : T(0.0f);
    }
  }
  Elements& thread_elements() { return elements; }
  Elements elements;
};
typedef simdgroup_matrix<float> simdgroup_float8x8;

template <typename T, int Columns = 8, int Rows = 8>
simdgroup_matrix<T> make_filled_simdgroup_matrix(T value) {
  simdgroup_matrix<T> m;
  m.elements = {{value, value}};
  return m;
}

template <typename T>
void simdgroup_load(simdgroup_matrix<T>& m, const T* source, ulong stride = 8,
                    ulong2 origin = ulong2(0), bool transpose = false, SIM_LINE) {
  if (sim::gather(source, line)[0] != source)
    sim::fail("lanes load a matrix from different places");
  const ulong row = sim::row_of(sim::lane()), column = sim::column_of(sim::lane());
  source += origin[1] * stride + origin[0];
  for (int i = 0; i < 2; ++i) {
    m.elements[i] = source[transpose ? (column + i) * stride + row : row * stride + column + i];
  }
}

template <typename R, typename A, typename B>
void simdgroup_multiply_accumulate(simdgroup_matrix<R>& d, simdgroup_matrix<A> a,
                                   simdgroup_matrix<B> b, simdgroup_matrix<R> c, SIM_LINE) {
  const float4 mine(a.elements[0], a.elements[1], b.elements[0], b.elements[1]);
  const auto all = sim::gather(mine, line);
  const unsigned row = sim::row_of(sim::lane()), column = sim::column_of(sim::lane());
  float sums[2] = {c.elements[0], c.elements[1]};
  for (unsigned k = 0; k < 8; ++k) {
    const float left = all[sim::owner_of(row, k)][k % 2];
    const float4 right = all[sim::owner_of(k, column)];
    for (int i = 0; i < 2; ++i) sums[i] = fma(left, right[2 + i], sums[i]);
  }
  d.elements = {{R(sums[0]), R(sums[1])}};
}

} // namespace metal
