// Runs a compiled kernel, a thread at a time, and watches every access that it makes.
#pragma once
#include <array>
#include <cstdint>
#include <span>
#include <string>

#include "simulator.h"

namespace sim {

constexpr unsigned SLOTS = 31;

struct Binding {
  std::span<unsigned char> bytes;
  bool is_tensor = false;
};
using Bindings = std::array<Binding, SLOTS>;

// Returns what the kernel did wrong, or nothing.
std::string dispatch(const Kernel& kernel, const Bindings& bindings, uint64_t threads,
                     uint64_t group_size);

} // namespace sim
