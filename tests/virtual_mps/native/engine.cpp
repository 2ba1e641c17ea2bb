#include "engine.h"

#include <ATen/Context.h>
#include <c10/util/StringUtil.h>
#include <dlfcn.h>
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <vector>

#include "memory.h"

namespace sim {
namespace {

constexpr size_t MOST_THREADS = 1024, STACK_BYTES = 256 * 1024, THREADGROUP_BYTES = 32 * 1024;
using Bytes = std::vector<unsigned char>;

enum class State { AT_BARRIER, AT_SIMD_OPERATION, DONE };

struct Fiber {
  jmp_buf context;
  bool started;
  Thread thread;
  State state;
  int line;
  Offer offer;
};

struct Variable {
  Bytes storage;
  std::span<unsigned char> bytes;
};

// One dispatch runs at a time.
std::mutex mutex;
Fiber fibers[MOST_THREADS];
alignas(64) unsigned char stacks[MOST_THREADS][STACK_BYTES];
Offer exchanged[MOST_THREADS];
jmp_buf scheduler;
Fiber* current;
const Kernel* kernel;
const Bindings* bindings;
std::map<int, Variable> variables;
std::vector<std::span<unsigned char>> readable, writable;
std::string fault;
unsigned sampled_groups = 0; // 0 unless counting
Counts counts;
std::vector<Counts> counted;

void suspend(State state, int line) {
  current->state = state;
  current->line = line;
  if (!_setjmp(current->context)) _longjmp(scheduler, 1);
}

// Starting a context takes system calls, so each thread stays on for the next group.
void run_kernels() {
  while (true) {
    kernel->run(current->thread);
    suspend(State::DONE, 0);
  }
}

void resume(Fiber& fiber) {
  current = &fiber;
  if (_setjmp(scheduler)) return;
  if (std::exchange(fiber.started, true)) _longjmp(fiber.context, 1);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[&fiber - fibers], 0, STACK_BYTES};
  makecontext(&context, run_kernels, 0);
  setcontext(&context);
}

bool in_step(std::span<Fiber> some) {
  return std::all_of(some.begin(), some.end(), [&](const Fiber& fiber) {
    return fiber.state == some[0].state && fiber.line == some[0].line;
  });
}

// As far as its next threadgroup barrier, so that a missing one has the greatest effect.
void run_simd_group(std::span<Fiber> lanes, bool reversed) {
  while (true) {
    for (size_t i = 0; i < lanes.size() && fault.empty(); ++i)
      resume(lanes[reversed ? lanes.size() - 1 - i : i]);
    const auto waiting = std::ranges::find(lanes, State::AT_SIMD_OPERATION, &Fiber::state);
    if (!fault.empty() || waiting == lanes.end()) return;
    if (lanes.size() < LANES || !in_step(lanes)) {
      fault = c10::str("only some lanes reach the SIMD operation on line ", waiting->line);
      return;
    }
    for (const Fiber& fiber : lanes) exchanged[&fiber - fibers] = fiber.offer;
  }
}

void run_group(unsigned group, unsigned groups, unsigned full_size, unsigned size, bool reversed) {
  const unsigned simd_groups = (size + LANES - 1) / LANES;
  const std::span<Fiber> all(fibers, size);
  for (auto& [_, variable] : variables) std::ranges::fill(variable.bytes, POISON);
  for (unsigned i = 0; i < size; ++i) {
    fibers[i].thread = {group * full_size + i, i,     group, i, i % LANES, i / LANES, size,
                        simd_groups,           groups};
  }
  while (true) {
    for (unsigned i = 0; i < simd_groups && fault.empty(); ++i) {
      const unsigned first = (reversed ? simd_groups - 1 - i : i) * LANES;
      run_simd_group(all.subspan(first, std::min(LANES, size - first)), reversed);
    }
    const auto waiting = std::ranges::find(all, State::AT_BARRIER, &Fiber::state);
    if (!fault.empty() || waiting == all.end()) return;
    if (!in_step(all))
      fault = c10::str("only some threads reach the barrier on line ", waiting->line);
  }
}

void run_grid(uint64_t threads, unsigned size, bool reversed) {
  const unsigned groups = (threads + size - 1) / size;
  for (unsigned i = 0; i < groups && fault.empty(); ++i) {
    const unsigned group = reversed ? groups - 1 - i : i;
    run_group(group, groups, size, std::min<uint64_t>(size, threads - uint64_t(group) * size),
              reversed);
  }
}

std::vector<Bytes> snapshot(const std::vector<std::span<unsigned char>>& regions) {
  std::vector<Bytes> copies;
  for (const auto region : regions) copies.emplace_back(region.begin(), region.end());
  return copies;
}

void run_in_both_orders(uint64_t threads, unsigned size) {
  const auto outputs = writable;
  const std::vector<Bytes> before = snapshot(outputs);
  run_grid(threads, size, false);
  const std::vector<Bytes> first = snapshot(outputs);
  for (size_t i = 0; i < outputs.size(); ++i) std::ranges::copy(before[i], outputs[i].begin());
  run_grid(threads, size, true);
  if (fault.empty() && snapshot(outputs) != first)
    fault = "the result depends on the order of threads";
}

void run_sample(int64_t threads, int64_t size) {
  counts = {.threads = threads,
            .group_size = size,
            .threads_run = std::min(threads, sampled_groups * size)};
  run_grid(counts.threads_run, size, false);
  counted.push_back(counts);
}

bool within(const void* start, size_t length, const void* address, size_t size) {
  const size_t offset = static_cast<const char*>(address) - static_cast<const char*>(start);
  return offset < length && size <= length - offset;
}

void check_access(const void* address, size_t size, bool write) {
  if (within(stacks[current - fibers], STACK_BYTES, address, size)) return;
  if (!write && within(exchanged, sizeof exchanged, address, size)) return;
  for (const auto region : write ? writable : readable) {
    if (within(region.data(), region.size(), address, size)) return;
  }
  if (!write && within(&current->thread, sizeof(Thread), address, size)) return;
  Dl_info accessed, own; // the kernel's own constants
  if (!write && dladdr(address, &accessed) && dladdr(kernel, &own) &&
      accessed.dli_fbase == own.dli_fbase)
    return;
  fail(write ? "a store out of bounds" : "a load out of bounds");
}

} // namespace

void fail(const char* reason) {
  fault = c10::str(reason, ", in thread ", current - fibers, " of group ",
                   current->thread.threadgroup_position_in_grid);
  _longjmp(scheduler, 1);
}

void* argument(unsigned slot, unsigned long size) {
  const Binding& binding = (*bindings)[slot];
  if (size && !binding.is_tensor && binding.bytes.size() != size)
    fail("a slot holds bytes of the wrong size");
  if (size && binding.is_tensor) fail("a tensor is bound to a slot that takes bytes");
  return binding.bytes.data();
}

void* threadgroup_memory(int id, unsigned long size, unsigned long alignment) {
  Variable& variable = variables[id];
  if (variable.storage.empty()) {
    // Aligned as its type asks and no better, with room on both sides for an overrun to show.
    variable.storage.assign(size + 8192, POISON);
    const uintptr_t middle = reinterpret_cast<uintptr_t>(variable.storage.data() + 4096);
    variable.bytes = {reinterpret_cast<unsigned char*>((middle & ~(2 * alignment - 1)) + alignment),
                      size};
    readable.push_back(variable.bytes);
    writable.push_back(variable.bytes);
    size_t total = 0;
    for (const auto& [_, each] : variables) total += each.bytes.size();
    if (total > THREADGROUP_BYTES) fail("more than 32 KiB of threadgroup memory");
  }
  return variable.bytes.data();
}

unsigned lane() {
  return current->thread.thread_index_in_simdgroup;
}

void count_access(bool masked) {
  ++counts.accesses;
  counts.masked += masked;
}

void start_counting(unsigned groups) {
  std::lock_guard lock(mutex);
  sampled_groups = groups;
}

std::vector<Counts> stop_counting() {
  std::lock_guard lock(mutex);
  sampled_groups = 0;
  return std::exchange(counted, {});
}

void barrier(int line) {
  ++counts.barriers;
  suspend(State::AT_BARRIER, line);
}

const Offer* exchange(int line, Offer mine) {
  ++counts.simd_operations;
  current->offer = mine;
  suspend(State::AT_SIMD_OPERATION, line);
  return exchanged + (current - fibers) / LANES * LANES;
}

std::string dispatch(const Kernel& compiled, const Bindings& bound, uint64_t threads,
                     uint64_t size) {
  std::lock_guard lock(mutex);
  kernel = &compiled;
  bindings = &bound;
  variables.clear();
  readable.clear();
  writable.clear();
  for (unsigned slot = 0; slot < SLOTS; ++slot) {
    if (!(kernel->slots >> slot & 1)) continue;
    if (bound[slot].bytes.empty()) return c10::str("buffer ", slot, " is not bound");
    readable.push_back(bound[slot].bytes);
    if (kernel->written_slots >> slot & 1) writable.push_back(bound[slot].bytes);
  }

  at::globalContext().setFlushDenormal(true);
  sampled_groups ? run_sample(threads, size) : run_in_both_orders(threads, size);
  at::globalContext().setFlushDenormal(false);
  // After a fault, threads were left in the middle of the kernel.
  for (Fiber& fiber : fibers) fiber.started &= fault.empty();
  return std::exchange(fault, "");
}

} // namespace sim

// The calls that -fsanitize=thread and -fsanitize=alignment put in a kernel.
extern "C" {
#define HOOKS(size)                                \
  SIM_API void __tsan_read##size(void* address) {  \
    sim::check_access(address, size, false);       \
  }                                                \
  SIM_API void __tsan_write##size(void* address) { \
    sim::check_access(address, size, true);        \
  }
HOOKS(1)
HOOKS(2)
HOOKS(4)
HOOKS(8)
HOOKS(16)
SIM_API void __tsan_read_range(void* address, size_t size) {
  sim::check_access(address, size, false);
}
SIM_API void __tsan_write_range(void* address, size_t size) {
  sim::check_access(address, size, true);
}
SIM_API void __tsan_init() {}
SIM_API void __ubsan_handle_type_mismatch_v1(void*, void*) {
  sim::fail("a misaligned access");
}
}
