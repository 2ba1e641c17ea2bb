// The CPU backend: each threadgroup is one call of the kernel, on one of torch's threads.
#include "backends/cpu/launcher.h"

#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <torch/csrc/stable/c/shim.h>

#include <atomic>
#include <cfenv>
#include <thread>

#include "backends/backend.h"
#include "params/runs.h"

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
// A waiting thread spins this many times, and then gives way to any thread that has work.
constexpr int SPINS_BEFORE_YIELDING = 2000;

struct alignas(64) Share {
  std::atomic<int64_t> next;
  int64_t end;
};

// One dispatch, as threads share it. Each thread starts on a range of groups of its own, so that it
// reads memory in one stream, and then steals what is left of the other threads' ranges: threads
// start at different times, and run at different speeds.
class Job {
 public:
  Job(const Dispatch& dispatch, CpuEntry entry, Report* report)
      : entry_(entry), params_(dispatch.params), groups_(dispatch.groups) {
    for (size_t i = 0; i < dispatch.buffers.size(); ++i)
      buffers_.push_back(address_of(dispatch, i, report));
    const int64_t grain = std::max<uint64_t>(1, WORK_FOR_A_THREAD / dispatch.group_work);
    if (groups_ <= grain) return;
    threads = std::min<int64_t>(at::get_num_threads(), (groups_ + grain - 1) / grain);
    step_ = std::max(grain, groups_ / threads / STEPS_IN_A_SHARE + 1);
  }

  void run_alone() const { entry_(buffers_.data(), params_, 0, groups_); }

  // It needs a share for each thread, and one more to count the groups that are done.
  Share* divide_into(Share* shares) {
    shares_ = shares;
    for (int64_t i = 0; i < threads; ++i) {
      shares[i].next.store(groups_ * i / threads, std::memory_order_relaxed);
      shares[i].end = groups_ * (i + 1) / threads;
    }
    return shares + threads + 1;
  }

  void help(int64_t own) const {
    int64_t done = 0;
    for (int64_t i = 0; i < threads; ++i) {
      Share& share = shares_[(own + i) % threads];
      for (int64_t begin;
           share.next < share.end && (begin = share.next.fetch_add(step_)) < share.end;) {
        const int64_t end = std::min(begin + step_, share.end);
        entry_(buffers_.data(), params_, begin, end);
        done += end - begin;
      }
    }
    if (done > 0) shares_[threads].next += done;
  }

  // It waits for the work and not for the threads, so it holds however few of those have started.
  void await() const {
    for (int spins = 0; shares_[threads].next < groups_;) {
      if (spins < SPINS_BEFORE_YIELDING) {
        ++spins;
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
      } else {
        std::this_thread::yield();
      }
    }
  }

  int64_t threads = 1;

 private:
  CpuEntry entry_;
  c10::SmallVector<void*, 18> buffers_;
  const void* params_;
  int64_t groups_, step_ = groups_;
  Share* shares_ = nullptr;
};

// Runs the jobs one after another, in one parallel region of torch's threads.
bool share_out(c10::SmallVectorImpl<Job>& jobs) {
  int64_t threads = 1, count = 0;
  for (const Job& job : jobs) threads = std::max(threads, job.threads), count += job.threads + 1;
  if (threads == 1) {
    for (const Job& job : jobs) job.run_alone();
    return true;
  }
  std::vector<Share> shares(count);
  Share* vacant = shares.data();
  for (Job& job : jobs) vacant = job.divide_into(vacant);
  // Every thread takes on the caller's floating-point environment, for `set_flush_denormal`.
  std::fenv_t callers;
  std::fegetenv(&callers);
  auto work = [&](int64_t own) {
    std::fenv_t before;
    std::fegetenv(&before);
    std::fesetenv(&callers);
    for (size_t i = 0; i < jobs.size(); ++i) {
      if (i > 0) jobs[i - 1].await();
      jobs[i].help(own);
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
            .least_tiled_tokens = 7,
            .packed_rows = CPU_PACKED_ROWS,
            .run_codes = CPU_RUN_CODES};
  }

  void prepare(const Variant& variant, bool, c10::Device) override { entry_of(variant); }

  static CpuEntry entry_of(const Variant& variant) {
    CpuEntry entry = variant.cpu_entry;
    if (!entry && (entry = catalogue().cpu_entry(variant))) variant.cpu_entry = entry;
    return entry;
  }

  void run(c10::ArrayRef<Dispatch> dispatches) override {
    Report report{};
    c10::SmallVector<Job, 1> jobs;
    jobs.reserve(dispatches.size());
    for (const Dispatch& dispatch : dispatches)
      if (const CpuEntry entry = entry_of(dispatch.variant))
        jobs.emplace_back(dispatch, entry, &report);
    TORCH_CHECK(share_out(jobs), dispatches[0].variant.name, ": torch's threads could not run it");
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
