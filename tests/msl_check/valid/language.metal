// Valid MSL that C++ for OpenCL would refuse, or that lies close to a rule. Not meant to be run.
#include <metal_stdlib>
using namespace metal;
namespace exact = metal::precise;

#define UNROLL _Pragma("clang loop unroll(full)")
#define SLOT 2

constant float table[2] = {0.5f, 0x1p-3f};
constant constexpr int count = 4;
constant float4 ones = float4(1.0f);
constant bool flag [[function_constant(0)]];

struct Pair {
  static constant constexpr int size = 2;
  float a, b;
  packed_float3 direction;

  float sum() const { return a + b; }
  float difference() const thread { return a - b; }
  float product() const device { return a * b; }
  float ratio() const constant { return a / b; }
  float first() const threadgroup { return a; }
  thread float& second() thread { return b; }
};

struct Counter {
  Counter(int start) thread : n(start) {}
  int next() { return advance(); }

 private:
  int advance() { return ++n; }
  int n;
};

float total() {
  return 0.0f;
}
template <typename... Rest>
float total(float first, Rest... rest) {
  return first + total(rest...);
}

template <typename T>
float deduced(T* p, const T& x) {
  return *p + x;
}
template <typename T>
T twice(thread const T& x) {
  return x + x;
}
void clear(thread float values[2], threadgroup float (&shared)[count]) {
  values[0] = shared[0] = 0.0f;
}

kernel void structs(device Pair* pairs [[buffer(0)]], constant Pair& given [[buffer(1)]],
                    threadgroup float* dynamic [[threadgroup(0)]],
                    uint2 position [[thread_position_in_grid]], ushort2 size [[threads_per_grid]],
                    uint lane [[thread_index_in_simdgroup]]) {
  threadgroup Pair shared;
  threadgroup float row[count], tile[count * 2][count + 1];
  Pair local = pairs[position.x], global = given;
  shared = lane ? local : pairs[1];
  pairs[0] = flag ? given : Pair{1.0f, 2.0f};
  local.second() = total(local.sum(), global.difference(), pairs->product(), given.ratio());
  tile[0][0] = shared.first() + Counter(1).next() + twice(1.0f) + twice(local.a);
  auto* pointer = &pairs->a;
  auto& reference = row[1];
  const auto& temporary = total();
  constant float* entry = table;
  device Pair* maybe = lane ? 0 : pairs;
  float values[2] = {deduced(pointer, *pointer), *entry};
  clear(values, row);
  for (float value : values) reference += value;
}

template <typename T, int N>
[[max_total_threads_per_threadgroup(256)]] kernel void vectors(device const vec<T, N>* x
                                                               [[buffer(0)]],
                                                               device T* y [[buffer(SLOT)]],
                                                               uint i [[thread_position_in_grid]]) {
  threadgroup vec<T, N> staged[count];
  staged[i] = x[i];
  const vec<float, N> wide = static_cast<vec<float, N>>(staged[0]);
  float4 v(wide[0], wide.y, 1, 2.0f);
  v.xy += float4(v.zw, 0.0f, 1.0h).wz * 2;
  v = select(fma(v, v, ones), exact::exp(-v), v > 0.0f);
  UNROLL for (int k = 0; k < N; ++k) y[k] = T(max(v[k], 0.0f) + dot(v, v));
  reinterpret_cast<device uint2*>(y)[i] = as_type<uint2>(half4(v)) >> 1;
}

template [[host_name("half_4")]] kernel decltype(vectors<half, 4>) vectors<half, 4>;
template [[host_name("bfloat_2")]] [[kernel]] void vectors<bfloat, 2>(
    device const bfloat2* x [[buffer(0)]], device bfloat* y [[buffer(SLOT)]],
    uint i [[thread_position_in_grid]]);

[[kernel]] void bfloats(device bfloat* b, device half* h, constant float& scale) {
  const float wide = b[0];
  b[1] = b[0] * b[1] + 1.0bf;
  bfloat sum = 0;
  sum += -b[1];
  b[3] = bfloat(b[0] > 0 ? exp(b[0]) : wide * b[1] + scale);
  h[0] = half(b[0]) + precise::tanh(h[1]);
}
