// Runs a compiled kernel, a thread at a time, and watches every access that it makes.
#pragma once
#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "simulator.h"

namespace sim {

constexpr unsigned SLOTS = 31;

struct Binding {
  std::span<unsigned char> bytes;
  bool is_tensor = false;
};
using Bindings = std::array<Binding, SLOTS>;

// What a launch does. Barriers and SIMD operations are counted for each thread that reaches them.
// An access is one thread's load or store in a row, of a vector or of one element.
struct Counts {
  int64_t threads, group_size;
  int64_t threads_run; // the sample that the rest is counted over
  int64_t barriers, simd_operations, accesses, masked;
};

// Until `stop_counting`, a dispatch runs only its first `groups` threadgroups, and those once. That
// makes real sizes affordable, and leaves most of the results unwritten.
void start_counting(unsigned groups);
std::vector<Counts> stop_counting();

// Returns what the kernel did wrong, or nothing.
std::string dispatch(const Kernel& kernel, const Bindings& bindings, uint64_t threads,
                     uint64_t group_size);

} // namespace sim
