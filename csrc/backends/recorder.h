// Keeps the launches that happen, on any thread, while a recording is open.
#pragma once
#include <memory>
#include <string>
#include <vector>

#include "backends/backend.h"

namespace metaltile {

struct LaunchRecord {
  std::string kernel;
  std::string device;
  uint64_t groups;
  uint32_t threads;
  bool aligned;
};

class Recording {
 public:
  Recording();
  ~Recording();
  Recording(const Recording&) = delete;
  void close();
  std::vector<LaunchRecord> launches() const;

  static void add(const Dispatch& dispatch);
  // For the work that an op leaves to one of torch's kernels.
  static void add(const char* torch_op, c10::Device device);

 private:
  static void append(const LaunchRecord& record);
  std::vector<LaunchRecord> launches_;
};

} // namespace metaltile
