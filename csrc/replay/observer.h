// Sees the ops that this thread calls through the dispatcher, by the hook that profilers use.
#pragma once
#include <ATen/record_function.h>

#include <functional>
#include <utility>

namespace metaltile {

class Observer {
 public:
  // `see` is called as each op starts, also for the ops that other ops call.
  explicit Observer(std::function<void(const at::RecordFunction&)> see)
      : see_(std::move(see)),
        outer_(std::exchange(innermost_, this)),
        handle_(
            at::addThreadLocalCallback(at::RecordFunctionCallback(&start).needsInputs(true).scopes(
                { at::RecordScope::FUNCTION }))) {}
  Observer(const Observer&) = delete;
  ~Observer() {
    at::removeCallback(handle_);
    innermost_ = outer_;
  }

 private:
  static std::unique_ptr<at::ObserverContext> start(const at::RecordFunction& call) {
    if (innermost_ && call.operator_name()) innermost_->see_(call);
    return nullptr;
  }

  static inline thread_local Observer* innermost_ = nullptr;
  const at::RecordFunctionGuard enabled_;
  const std::function<void(const at::RecordFunction&)> see_;
  Observer* const outer_;
  const at::CallbackHandle handle_;
};

} // namespace metaltile
