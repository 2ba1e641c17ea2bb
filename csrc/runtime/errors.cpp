#include "runtime/errors.h"

#include <c10/util/Exception.h>

#include <unordered_map>
#include <vector>

namespace metaltile {
namespace {

// Messages are numbered from 1.
std::mutex messages_mutex;
std::vector<std::string> messages;
std::unordered_map<std::string, uint32_t> numbers;

constexpr char LATE[] = " (the GPU met this in earlier work, and has only now reported it)";

uint64_t read(const uint64_t& word) {
  return __atomic_load_n(&word, __ATOMIC_RELAXED);
}

} // namespace

uint32_t complaint(const std::string& message) {
  std::lock_guard lock(messages_mutex);
  const auto [entry, added] = numbers.try_emplace(message, messages.size() + 1);
  if (added) messages.push_back(message);
  return entry->second;
}

std::optional<std::string> take_message(Report& report) {
  if (read(report.words[0]) == 0) return std::nullopt;
  std::lock_guard lock(messages_mutex);
  const uint64_t low = read(report.words[0]), high = read(report.words[1]), number = low >> 32;
  if (number == 0 || number != high >> 32) return std::nullopt;
  for (uint64_t& word : report.words) __atomic_store_n(&word, 0, __ATOMIC_RELAXED);
  return messages.at(number - 1) + std::to_string(int64_t(high << 32 | uint32_t(low)));
}

void DeferredErrors::watch(Report* report) {
  *report = {};
  report_ = report;
}

void DeferredErrors::post(std::string message) {
  std::lock_guard lock(mutex_);
  if (!any_posted_.exchange(true)) posted_ = std::move(message);
}

void DeferredErrors::raise_if_any() {
  if (any_posted_) {
    std::lock_guard lock(mutex_);
    TORCH_CHECK(!any_posted_.exchange(false), posted_, LATE);
  }
  if (Report* report = report_) {
    const std::optional<std::string> message = take_message(*report);
    TORCH_CHECK(!message, *message, LATE);
  }
}

} // namespace metaltile
