// What a compiled kernel and the simulator know of each other.
#pragma once

#define SIM_API __attribute__((visibility("default")))

namespace sim {

constexpr unsigned LANES = 32;
constexpr unsigned EXCHANGED_BYTES = 16;

// Named after the attributes that bind them. Grids have one dimension.
struct Thread {
  unsigned thread_position_in_grid;
  unsigned thread_position_in_threadgroup;
  unsigned threadgroup_position_in_grid;
  unsigned thread_index_in_threadgroup;
  unsigned thread_index_in_simdgroup;
  unsigned simdgroup_index_in_threadgroup;
  unsigned threads_per_threadgroup;
  unsigned simdgroups_per_threadgroup;
  unsigned threadgroups_per_grid;
};

struct Kernel {
  void (*run)(const Thread&);
  unsigned max_threads;
  unsigned slots; // a bit for each buffer index
  unsigned written_slots;
};

struct alignas(EXCHANGED_BYTES) Offer {
  unsigned char bytes[EXCHANGED_BYTES];
};

// `size` is that of the referenced type, or 0 for a pointer.
SIM_API void* argument(unsigned slot, unsigned long size);
SIM_API void* threadgroup_memory(int variable, unsigned long size, unsigned long alignment);
SIM_API unsigned lane();
SIM_API void barrier(int line);
// Waits for the whole SIMD group, and returns what each lane offered.
SIM_API const Offer* exchange(int line, Offer mine);
SIM_API void count_access(bool masked);
[[noreturn]] SIM_API void fail(const char* reason);

} // namespace sim
