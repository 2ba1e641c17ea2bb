// The kernel variants. The build generates their table from the foot of each .metal file.
#pragma once
#include <cstdint>
#include <span>

namespace metaltile {

enum InstructionSet { BASELINE, AVX2, AVX512, INSTRUCTION_SETS };

// Runs the groups from `begin` up to `end`.
using CpuEntry = void (*)(void* const* buffers, const void* params, uint32_t begin, uint32_t end);

struct Family {
  const char* mps_text;
  const char* cuda_text;
  const CpuEntry* cpu_entries[INSTRUCTION_SETS];
};

struct Variant {
  const char* name; // the kernel and its template arguments, joined by underscores
  const Family* family;
  uint32_t index_in_family;
  // A letter for each buffer: float, half, bfloat or x for others; a capital if it is written.
  const char* buffers;
  const char* mps_entry;
  const char* cuda_entry;
};

std::span<const Variant> all_variants();

} // namespace metaltile
