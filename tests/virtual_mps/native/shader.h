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

// While work is held back, the host learns nothing of it, as if the GPU had not got that far:
// neither what it wrote to a shared buffer, nor that its command buffer failed.
void hold_back(bool held);
// Fails the command buffer being encoded. Only one that the launcher watches tells anyone.
void fail_command_buffer(const std::string& reason);

} // namespace sim
