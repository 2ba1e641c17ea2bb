// Kernels as run-time objects. The host binary holds no kernel: it asks a catalogue for each one.
#pragma once
#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/export.h"

namespace metaltile {

// Runs the groups from `begin` up to `end`.
using CpuEntry = void (*)(void* const* buffers, const void* params, uint32_t begin, uint32_t end);

// In `Variant::buffers`, the letter of the error `Report`, a buffer that the backend supplies.
constexpr char REPORT = 'R';

// A kernel with its template arguments. It is never destroyed, so a reference to it may be kept.
struct Variant {
  std::string kernel;
  std::vector<std::string> arguments;
  std::string name; // of its entry point
  // A letter for each buffer's element type: f for float, h for half, b for bfloat, x for any
  // other. It is a capital if the kernel writes to the buffer.
  std::string buffers;
  mutable std::atomic<CpuEntry> cpu_entry{nullptr}; // once it has been loaded
};

// Knows the kernels' sources, and compiles them. Its functions may wait for Python's global lock,
// so a caller must hold no lock of its own.
class Catalogue {
 public:
  virtual ~Catalogue() = default;
  // Fills in `name` and `buffers`, or raises if there can be no such variant.
  virtual void describe(Variant& variant) = 0;
  // Null, to skip the launch, during a dry run that only learns which kernels some calls need.
  virtual CpuEntry cpu_entry(const Variant& variant) = 0;
  // A cubin, or PTX, for a compute capability such as 90.
  virtual std::string cuda_code(const Variant& variant, bool aligned, int capability) = 0;
  virtual std::string mps_source(const Variant& variant, bool aligned) = 0;
  // Runs `compile`, and tells the user if that takes long.
  virtual void wait_for_mps(const Variant& variant, const std::function<void()>& compile) = 0;
};

void set_catalogue(Catalogue* catalogue);
METALTILE_API Catalogue& catalogue();

// The one `Variant` for these arguments. This compiles nothing, and takes no lock once the calling
// thread has asked for that variant.
const Variant& variant_of(std::string_view kernel, std::span<const std::string_view> arguments);

// The compiled code that a GPU has loaded, by variant and by whether it assumes aligned buffers.
template <typename Code>
class Loaded {
 public:
  // Calls `load` if the code is missing. Racing threads may each call it, and all get the first
  // result.
  template <typename Load>
  const Code& get(const Variant& variant, bool aligned, Load load) {
    std::unique_lock lock(mutex_);
    if (const auto found = codes_.find({&variant, aligned}); found != codes_.end())
      return found->second;
    lock.unlock();
    Code code = load();
    lock.lock();
    return codes_.try_emplace({&variant, aligned}, std::move(code)).first->second;
  }

 private:
  std::mutex mutex_;
  std::map<std::pair<const Variant*, bool>, Code> codes_;
};

} // namespace metaltile
