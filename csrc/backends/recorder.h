// Ways to see the launches that happen.
#pragma once
#include <functional>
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

// Keeps the launches of every thread while it is open.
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

// Is told of each kernel that this thread launches while it lives.
class Listener {
 public:
  explicit Listener(std::function<void(const Dispatch&)> hear);
  ~Listener();
  Listener(const Listener&) = delete;

 private:
  friend class Recording;
  const std::function<void(const Dispatch&)> hear_;
  Listener* const outer_;
};

} // namespace metaltile
