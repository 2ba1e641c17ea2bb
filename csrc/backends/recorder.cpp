#include "backends/recorder.h"

#include <atomic>
#include <mutex>
#include <utility>

namespace metaltile {
namespace {

std::mutex mutex;
std::vector<Recording*> open_recordings;
std::atomic<bool> any_open{false};
thread_local Listener* listener = nullptr;

} // namespace

Listener::Listener(std::function<void(const Dispatch&)> hear)
    : hear_(std::move(hear)), outer_(std::exchange(listener, this)) {}

Listener::~Listener() {
  listener = outer_;
}

Recording::Recording() {
  std::lock_guard lock(mutex);
  open_recordings.push_back(this);
  any_open = true;
}

Recording::~Recording() {
  close();
}

void Recording::close() {
  std::lock_guard lock(mutex);
  std::erase(open_recordings, this);
  any_open = !open_recordings.empty();
}

std::vector<LaunchRecord> Recording::launches() const {
  std::lock_guard lock(mutex);
  return launches_;
}

void Recording::append(const LaunchRecord& record) {
  std::lock_guard lock(mutex);
  for (Recording* recording : open_recordings) recording->launches_.push_back(record);
}

void Recording::add(const Dispatch& d) {
  if (listener) listener->hear_(d);
  if (any_open) append({d.variant.name, d.device.str(), d.groups, d.threads, d.aligned});
}

void Recording::add(const char* torch_op, c10::Device device) {
  if (any_open) append({torch_op, device.str(), 0, 0, false});
}

} // namespace metaltile
