// Valid uses of SIMD groups, their matrices, and atomics. Not meant to be run.
#include <metal_simdgroup_matrix>
#include <metal_stdlib>
using metal::mem_flags;

template <typename T>
struct Tile {
  metal::simdgroup_matrix<T, 8, 8> parts[2];
};

template <typename T>
float row_sum(thread const Tile<T>& tile) {
  return float(tile.parts[0].thread_elements()[0]) + float(tile.parts[0].thread_elements()[1]);
}

template <typename T>
kernel void product(device const T* a [[buffer(0)]], device float* c [[buffer(1)]],
                    constant uint& stride [[buffer(2)]]) {
  alignas(16) threadgroup T staged[64];
  Tile<T> tile;
  simdgroup_load(tile.parts[0], a, stride, ulong2(0, 8), true);
  metal::simdgroup_store(tile.parts[0], staged);
  metal::simdgroup_barrier(mem_flags::mem_threadgroup | mem_flags::mem_device);
  metal::simdgroup_load(tile.parts[1], staged, 8);
  metal::simdgroup_float8x8 sum = metal::make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
  metal::simdgroup_multiply_accumulate(sum, tile.parts[0], tile.parts[1], sum);
  metal::simdgroup_multiply(sum, metal::simdgroup_float8x8(2.0f), sum);
  thread auto& elements = sum.thread_elements();
  for (int i = 0; i < 2; ++i) elements[i] *= row_sum(tile);
  tile.parts[0].thread_elements()[1] = T(elements[1]);
  metal::simdgroup_store(sum, c, stride);
}

#define INSTANTIATE(T) template [[host_name("product_" #T)]] kernel decltype(product<T>) product<T>;
INSTANTIATE(float)
INSTANTIATE(half)
INSTANTIATE(bfloat)

using namespace metal;

kernel void reduce(device const float2* x, device atomic_float* total, device atomic<uint>* count,
                   ushort lane [[thread_index_in_simdgroup]]) {
  threadgroup atomic_int seen;
  float2 v = simd_shuffle(x[lane], lane ^ 1) + simd_shuffle_xor(x[lane], 2);
  v.x = simd_sum(v.x) + simd_max(v.y) + simd_broadcast(v.x, 0);
  atomic_store_explicit(&seen, 0, memory_order_relaxed);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (simd_any(v.x > 0) && simd_all(isfinite(v.y))) {
    atomic_fetch_add_explicit(total, v.x, memory_order_relaxed);
    atomic_fetch_max_explicit(count, atomic_load_explicit(&seen, memory_order_relaxed),
                              memory_order_relaxed);
  }
}
