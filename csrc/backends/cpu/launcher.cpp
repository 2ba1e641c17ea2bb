// The CPU backend: each threadgroup is one call of the kernel, on one of torch's threads.
#include "backends/cpu/launcher.h"

#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <c10/util/FunctionRef.h>
#include <torch/csrc/stable/c/shim.h>

#include <atomic>
#include <cfenv>

#include "backends/backend.h"

namespace metaltile::cpu {
namespace {

// Waking another thread costs about as much as computing this many elements.
constexpr uint64_t WORK_FOR_A_THREAD = 16384;

enum InstructionSet { BASELINE, AVX2, AVX512 };

// The instruction set that torch chose, so that ATEN_CPU_CAPABILITY steers our kernels too.
InstructionSet instruction_set() {
  static const InstructionSet chosen = [] {
    const std::string name = at::get_cpu_capability();
    return name == "AVX512" ? AVX512 : name == "AVX2" ? AVX2 : BASELINE;
  }();
  return chosen;
}

constexpr int64_t STEPS_IN_A_SHARE = 16;

struct alignas(64) Share {
  std::atomic<int64_t> next;
  int64_t end;
};

// Runs the groups on torch's threads. Each thread starts on a range of its own, so that it reads
// memory in one stream, and then steals what is left of the other threads' ranges: threads start at
// different times, and run at different speeds.
bool share_out(int64_t groups, int64_t grain, c10::function_ref<void(int64_t, int64_t)> run) {
  const int64_t threads = std::min<int64_t>(at::get_num_threads(), (groups + grain - 1) / grain);
  const int64_t step = std::max(grain, groups / threads / STEPS_IN_A_SHARE + 1);
  std::vector<Share> shares(threads);
  for (int64_t i = 0; i < threads; ++i) {
    shares[i].next = groups * i / threads;
    shares[i].end = groups * (i + 1) / threads;
  }
  // Every thread takes on the caller's floating-point environment, for `set_flush_denormal`.
  std::fenv_t callers;
  std::fegetenv(&callers);
  auto work = [&](int64_t own) {
    std::fenv_t before;
    std::fegetenv(&before);
    std::fesetenv(&callers);
    for (int64_t i = 0; i < threads; ++i) {
      Share& share = shares[(own + i) % threads];
      for (int64_t begin;
           share.next < share.end && (begin = share.next.fetch_add(step)) < share.end;)
        run(begin, std::min(begin + step, share.end));
    }
    std::fesetenv(&before);
  };
  // This is at::parallel_for as compiled into torch. Compiling that template here would need
  // OpenMP, and on a Mac would bind to whichever copy of OpenMP the process loaded first.
  const auto call = [](int64_t own, int64_t, void* f) { (*static_cast<decltype(work)*>(f))(own); };
  return torch_parallel_for(0, threads, 1, call, &work) == AOTI_TORCH_SUCCESS;
}

class CpuBackend : public Backend {
  // The groups are the same on every machine, so that sums over groups do not change with the
  // thread count.
  Traits traits(c10::Device) override {
    const uint32_t floats_in_a_register = 4 << instruction_set();
    return {.simd_width = 1,
            .pack_elements_16 = 1,
            .pack_elements_32 = 1,
            .row_elements = UINT32_MAX,
            .resident_groups = 32,
            .tile_rows = 2 * floats_in_a_register,
            .key_tile_size = 1,
            .least_tiled_tokens = 7};
  }

  void prepare(const Variant& variant, bool, c10::Device) override { entry_of(variant); }

  static CpuEntry entry_of(const Variant& variant) {
    CpuEntry entry = variant.cpu_entry;
    if (!entry && (entry = catalogue().cpu_entry(variant))) variant.cpu_entry = entry;
    return entry;
  }

  void run(const Dispatch& dispatch) override {
    const Variant& variant = dispatch.variant;
    const CpuEntry entry = entry_of(variant);
    if (!entry) return;
    c10::SmallVector<void*, 32> buffers;
    Report report{};
    for (size_t i = 0; i < dispatch.buffers.size(); ++i)
      buffers.push_back(address_of(dispatch, i, &report));
    const int64_t grain = std::max<uint64_t>(1, WORK_FOR_A_THREAD / dispatch.group_work);
    const auto run = [&](int64_t begin, int64_t end) {
      entry(buffers.data(), dispatch.params, begin, end);
    };
    if (int64_t(dispatch.groups) <= grain) {
      run(0, dispatch.groups);
    } else {
      TORCH_CHECK(share_out(dispatch.groups, grain, run), variant.name,
                  ": torch's threads could not run it");
    }
    const std::optional<std::string> message = take_message(report);
    TORCH_CHECK(!message, *message);
  }
};

const bool registered = register_backend(c10::kCPU, new CpuBackend);

} // namespace

const char* instruction_set_name() {
#ifdef __aarch64__
  return "NEON";
#else
  return instruction_set() == AVX512 ? "AVX-512" : instruction_set() == AVX2 ? "AVX2" : "SSE2";
#endif
}

} // namespace metaltile::cpu
