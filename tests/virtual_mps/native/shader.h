#pragma once
#include <atomic>
#include <string>

namespace sim {

struct Settings {
  std::string compiler;         // a shell command
  uint64_t thread_limit = 1024; // what register pressure leaves of a group
  std::atomic<int64_t> commits = 0;
};
extern Settings settings;

} // namespace sim
