// What threads do together: barriers, SIMD-group functions and matrices, and atomics.
#pragma once

namespace __msl {

template <typename T>
constexpr bool crosses_lanes = __is_arithmetic(T) && sizeof(T) <= 4 && !__is_same(T, bool);
template <typename T, int N>
constexpr bool crosses_lanes<vec<T, N>> = crosses_lanes<T>;

template <typename T>
struct thread_elements {
  thread T& operator[](int i) thread
      __attribute__((diagnose_if(i < 0 || i > 1, "a lane owns elements 0 and 1", "error")));
  T operator[](int i) const thread
      __attribute__((diagnose_if(i < 0 || i > 1, "a lane owns elements 0 and 1", "error")));

  T __elements[64];
};

} // namespace __msl

namespace metal {

enum class mem_flags { mem_none, mem_device, mem_threadgroup, mem_texture };
mem_flags operator|(mem_flags, mem_flags);
void threadgroup_barrier(mem_flags);
void simdgroup_barrier(mem_flags);

#define __MSL_ACROSS_LANES(name, ...)                              \
  template <typename T, __msl::when<__msl::crosses_lanes<T>> = 0>  \
  T name(__VA_ARGS__);                                             \
  template <typename T, __msl::when<!__msl::crosses_lanes<T>> = 0> \
  T name(__VA_ARGS__) __attribute__((unavailable("it takes no bfloat, bool or 64-bit type")));

__MSL_ACROSS_LANES(simd_sum, T);
__MSL_ACROSS_LANES(simd_product, T);
__MSL_ACROSS_LANES(simd_min, T);
__MSL_ACROSS_LANES(simd_max, T);
__MSL_ACROSS_LANES(simd_and, T);
__MSL_ACROSS_LANES(simd_or, T);
__MSL_ACROSS_LANES(simd_xor, T);
__MSL_ACROSS_LANES(simd_prefix_inclusive_sum, T);
__MSL_ACROSS_LANES(simd_prefix_exclusive_sum, T);
__MSL_ACROSS_LANES(simd_prefix_inclusive_product, T);
__MSL_ACROSS_LANES(simd_prefix_exclusive_product, T);
__MSL_ACROSS_LANES(simd_broadcast_first, T);
__MSL_ACROSS_LANES(simd_broadcast, T, ushort);
__MSL_ACROSS_LANES(simd_shuffle, T, ushort);
__MSL_ACROSS_LANES(simd_shuffle_xor, T, ushort);
__MSL_ACROSS_LANES(simd_shuffle_up, T, ushort);
__MSL_ACROSS_LANES(simd_shuffle_down, T, ushort);
__MSL_ACROSS_LANES(simd_shuffle_rotate_up, T, ushort);
__MSL_ACROSS_LANES(simd_shuffle_rotate_down, T, ushort);
__MSL_ACROSS_LANES(simd_shuffle_and_fill_up, T, T, ushort);
__MSL_ACROSS_LANES(simd_shuffle_and_fill_down, T, T, ushort);

struct simd_vote {
  typedef uint64_t vote_t;
  explicit simd_vote(vote_t = 0);
  explicit operator vote_t() const;
  bool all() const;
  bool any() const;
};

bool simd_any(bool), simd_all(bool), simd_is_first();
simd_vote simd_ballot(bool), simd_active_threads_mask();

template <typename T, int Columns, int Rows = Columns>
struct simdgroup_matrix {
  static_assert(__msl::one_of<T, half, bfloat, float> && Columns == 8 && Rows == 8,
                "a simdgroup_matrix is 8 by 8, of half, bfloat or float");

  simdgroup_matrix() = default;
  explicit simdgroup_matrix(T diagonal);
  thread __msl::thread_elements<T>& thread_elements() thread;
  thread const __msl::thread_elements<T>& thread_elements() const thread;
};

typedef simdgroup_matrix<half, 8> simdgroup_half8x8;
typedef simdgroup_matrix<bfloat, 8> simdgroup_bfloat8x8;
typedef simdgroup_matrix<float, 8> simdgroup_float8x8;

template <typename T, int Columns, int Rows = Columns>
simdgroup_matrix<T, Columns, Rows> make_filled_simdgroup_matrix(T);

#define __MSL_MATRIX_ACCESS(space)                                                                \
  template <typename T>                                                                           \
  void simdgroup_load(thread simdgroup_matrix<T, 8>&, space const T*, ulong elements_per_row = 8, \
                      ulong2 origin = 0, bool transpose = false);                                 \
  template <typename T>                                                                           \
  void simdgroup_store(simdgroup_matrix<T, 8>, space T*, ulong elements_per_row = 8,              \
                       ulong2 origin = 0, bool transpose = false);

__MSL_MATRIX_ACCESS(device);
__MSL_MATRIX_ACCESS(threadgroup);

template <typename D, typename A, typename B>
void simdgroup_multiply(thread simdgroup_matrix<D, 8>&, simdgroup_matrix<A, 8>,
                        simdgroup_matrix<B, 8>);
template <typename D, typename A, typename B, typename C>
void simdgroup_multiply_accumulate(thread simdgroup_matrix<D, 8>&, simdgroup_matrix<A, 8>,
                                   simdgroup_matrix<B, 8>, simdgroup_matrix<C, 8>);
template <typename T>
simdgroup_matrix<T, 8> operator*(simdgroup_matrix<T, 8>, simdgroup_matrix<T, 8>);

// The only order before Metal 3.2.
enum memory_order { memory_order_relaxed };

template <typename T>
struct atomic {
  static_assert(__msl::one_of<T, int, uint, bool, float, ulong>,
                "an atomic holds int, uint, bool, float or ulong");
  typedef T __value;
  atomic() = default;
  atomic(const atomic&) = delete;

  T __held;
};

typedef atomic<int> atomic_int;
typedef atomic<uint> atomic_uint;
typedef atomic<bool> atomic_bool;
typedef atomic<float> atomic_float;
typedef atomic<ulong> atomic_ulong;

#define __MSL_ATOMIC(space, Result, name, types, ...)                        \
  template <typename T, __msl::when<__msl::one_of<T, __MSL_LIST types>> = 0> \
  Result atomic_##name##_explicit(volatile space atomic<T>*, __VA_ARGS__);
#define __MSL_LIST(...) __VA_ARGS__
#define __MSL_VALUE typename atomic<T>::__value

// clang-format off
#define __MSL_ATOMICS(space)                                                                 \
  __MSL_ATOMIC(const space, T, load, (int, uint, bool, float), memory_order)                 \
  __MSL_ATOMIC(space, void, store, (int, uint, bool, float), __MSL_VALUE, memory_order)      \
  __MSL_ATOMIC(space, T, exchange, (int, uint, bool, float), __MSL_VALUE, memory_order)      \
  __MSL_ATOMIC(space, bool, compare_exchange_weak, (int, uint, bool, float), thread T*,      \
               __MSL_VALUE, memory_order, memory_order)                                      \
  __MSL_ATOMIC(space, T, fetch_add, (int, uint), __MSL_VALUE, memory_order)                  \
  __MSL_ATOMIC(space, T, fetch_sub, (int, uint), __MSL_VALUE, memory_order)                  \
  __MSL_ATOMIC(space, T, fetch_min, (int, uint), __MSL_VALUE, memory_order)                  \
  __MSL_ATOMIC(space, T, fetch_max, (int, uint), __MSL_VALUE, memory_order)                  \
  __MSL_ATOMIC(space, T, fetch_and, (int, uint), __MSL_VALUE, memory_order)                  \
  __MSL_ATOMIC(space, T, fetch_or, (int, uint), __MSL_VALUE, memory_order)                   \
  __MSL_ATOMIC(space, T, fetch_xor, (int, uint), __MSL_VALUE, memory_order)
// clang-format on

__MSL_ATOMICS(device);
__MSL_ATOMICS(threadgroup);

float atomic_fetch_add_explicit(volatile device atomic_float*, float, memory_order);
float atomic_fetch_sub_explicit(volatile device atomic_float*, float, memory_order);
void atomic_min_explicit(volatile device atomic_ulong*, ulong, memory_order);
void atomic_max_explicit(volatile device atomic_ulong*, ulong, memory_order);

} // namespace metal
