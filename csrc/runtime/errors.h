// Errors that a device finds while it runs, raised without waiting for the device.
#pragma once
#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>

#include "params/report.h"
#include "runtime/export.h"

namespace metaltile {

// Registers an error message, and returns the number that a kernel writes to its `Report` to raise
// it. The bad value is appended to the message. A number stays valid for good, since a captured
// launch may be replayed at any time.
uint32_t complaint(const std::string& message);

// Empties the report, and returns its message if a kernel has written one.
std::optional<std::string> take_message(Report& report);

// What has gone wrong on a GPU since the last launch.
class METALTILE_API DeferredErrors {
 public:
  // The report that the GPU's kernels write. It must never be freed.
  void watch(Report* report);
  // For a failure that the driver tells of, on any thread.
  void post(std::string message);
  // Raises each error once. It costs two loads when there is none.
  void raise_if_any();

 private:
  std::atomic<Report*> report_{nullptr};
  std::atomic<bool> any_posted_{false};
  std::mutex mutex_;
  std::string posted_;
};

} // namespace metaltile
