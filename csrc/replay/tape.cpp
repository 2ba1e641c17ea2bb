#include "replay/tape.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <map>

#include "backends/recorder.h"
#include "replay/observer.h"

namespace metaltile {
namespace {

// The ops were recorded below autograd and autocast, and perhaps on inference tensors.
struct AsRecorded {
  const c10::InferenceMode inference;
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
};

// An op such as `reshape` counts as a view: if it copies, that is seen as another op.
bool does_no_work(const c10::OperatorName& name) {
  const auto& returns = c10::Dispatcher::singleton().findOp(name)->schema().returns();
  const c10::AliasInfo* alias = returns.empty() ? nullptr : returns[0].alias_info();
  return allocates(name.name) || (alias && !alias->isWrite());
}

} // namespace

// Makes the plan during one replay.
class Tape::Planner {
 public:
  explicit Planner(Tape& tape) : tape_(tape), slots_(tape.slots_) {}

  void run() {
    for (size_t i = 0; i < tape_.entries_.size(); ++i) {
      if (!plan_launches(tape_.entries_[i])) tape_.stages_.push_back({{}, &tape_.entries_[i]});
      for (const size_t slot : tape_.last_uses_[i]) retire(slot);
    }
    for (const Entry::Result& output : tape_.outputs_) homes_.erase(output.slot);
    for (const auto& [slot, home] : homes_) slots_[slot].assign(home);
  }

 private:
  // Calls the op, and is true if its launches can stand for it from now on.
  bool plan_launches(const Entry& entry) {
    if (!entry.is_ours() && !allocates(entry.name())) return tape_.call(entry), false;
    std::vector<Dispatch> launches;
    std::deque<Operands>& operands = tape_.operands_;
    const size_t first = operands.size();
    bool only_launches = true;
    {
      const Observer observer([&](const at::RecordFunction& op) {
        const c10::OperatorName name = *op.operator_name();
        only_launches &= names_our_op(name.name) || does_no_work(name);
      });
      const Listener listener([&](Dispatch launch) {
        const char* params = static_cast<const char*>(launch.params);
        operands.push_back({launch.buffers.vec(), {params, params + launch.params_size}});
        launch.buffers = operands.back().buffers;
        launch.params = operands.back().params.data();
        launches.push_back(launch);
      });
      tape_.call(entry);
    }
    if (!only_launches) return operands.resize(first), false;

    for (const Entry::Result& result : entry.results) find_home(result.slot);
    const size_t first_scratch = slots_.size();
    for (size_t i = first; i < operands.size(); ++i) {
      for (at::TensorBase& buffer : operands[i].buffers)
        if (buffer.defined())
          buffer = slots_[slot_of(buffer, entry, first_scratch)].new_view(buffer);
    }
    for (size_t slot = first_scratch; slot < slots_.size(); ++slot) retire(slot);
    for (const Dispatch& launch : launches) append(launch);
    return true;
  }

  // A buffer that is no argument or result is the op's scratch, and gets a new slot.
  size_t slot_of(const at::TensorBase& buffer, const Entry& entry, size_t first_scratch) {
    std::vector<size_t> candidates = entry.uses;
    for (const Entry::Result& result : entry.results) candidates.push_back(result.slot);
    for (size_t slot = first_scratch; slot < slots_.size(); ++slot) candidates.push_back(slot);
    for (const size_t slot : candidates)
      if (slots_[slot].storage().is_alias_of(buffer.storage())) return slot;
    slots_.emplace_back(Slot::MADE, buffer.storage()).assign(buffer.storage());
    find_home(slots_.size() - 1);
    return slots_.size() - 1;
  }

  void append(const Dispatch& launch) {
    std::vector<Stage>& stages = tape_.stages_;
    if (stages.empty() || stages.back().entry || stages.back().launches[0].device != launch.device)
      stages.emplace_back();
    stages.back().launches.push_back(launch);
  }

  // A slot's home is its memory in later replays: that of a slot which is done with, if one fits.
  void find_home(size_t slot) {
    const c10::Storage& fresh = slots_[slot].storage();
    const auto fits = [&](const c10::Storage& other) {
      return other.nbytes() == fresh.nbytes() && other.device() == fresh.device();
    };
    const auto is_it = [&](const Entry::Result& output) { return output.slot == slot; };
    const auto found = std::find_if(vacant_.begin(), vacant_.end(), fits);
    if (found == vacant_.end() ||
        std::any_of(tape_.outputs_.begin(), tape_.outputs_.end(), is_it)) {
      homes_[slot] = fresh;
    } else {
      homes_[slot] = *found;
      vacant_.erase(found);
    }
  }

  void retire(size_t slot) {
    slots_[slot].release();
    if (homes_.contains(slot)) {
      vacant_.push_back(homes_[slot]);
    } else {
      tape_.stages_.back().releases.push_back(slot);
    }
  }

  Tape& tape_;
  std::vector<Slot>& slots_;
  std::map<size_t, c10::Storage> homes_;
  std::vector<c10::Storage> vacant_;
};

Tape::Tape(std::vector<Slot> slots, size_t inputs, const std::vector<Entry>& once,
           std::vector<Entry> entries, std::vector<Entry::Result> outputs)
    : slots_(std::move(slots)),
      inputs_(inputs),
      entries_(std::move(entries)),
      outputs_(std::move(outputs)),
      last_uses_(entries_.size()),
      addresses_(slots_.size()) {
  const AsRecorded guard;
  for (const Entry& entry : once) call(entry);

  std::vector<bool> seen(slots_.size());
  for (const Entry::Result& output : outputs_) seen[output.slot] = true;
  std::vector<c10::Device> devices;
  for (size_t i = entries_.size(); i-- > 0;) {
    std::vector<size_t> touched = entries_[i].uses;
    for (const Entry::Result& result : entries_[i].results) touched.push_back(result.slot);
    for (const size_t slot : touched) {
      if (!seen[slot] && slots_[slot].origin == Slot::MADE) last_uses_[i].push_back(slot);
      if (slots_[slot].origin != Slot::CONSTANT) devices.push_back(slots_[slot].storage().device());
      seen[slot] = true;
    }
    // A graph would repeat the same random numbers.
    may_be_graph_ &= !entries_[i].is_random;
  }
  for (size_t slot = 0; slot < slots_.size(); ++slot) {
    if (!seen[slot] && slots_[slot].origin == Slot::CONSTANT) slots_[slot].release();
    recorded_views_.push_back(slots_[slot].views.size());
  }
  if (!devices.empty()) device_ = devices[0];
  for (const c10::Device device : devices) may_be_graph_ &= device == device_ && device.is_cuda();
  may_be_graph_ &= !devices.empty();
}

void Tape::call(const Entry& entry) {
  torch::jit::Stack stack = entry.arguments;
  entry.op.callBoxed(stack);
  c10::SmallVector<at::Tensor, 4> returned;
  for (const c10::IValue& value : stack)
    with_tensors(value, [&](const at::Tensor& tensor) { return returned.emplace_back(tensor); });
  for (const Entry::Result& result : entry.results) {
    TORCH_CHECK(
        result.position < returned.size() && same_layout(returned[result.position], result.view),
        entry.name(), " gave a result of another shape or layout than when it was recorded");
    slots_[result.slot].assign(returned[result.position].storage());
  }
}

void Tape::call_all() {
  for (size_t i = 0; i < entries_.size(); ++i) {
    call(entries_[i]);
    for (const size_t slot : last_uses_[i]) slots_[slot].release();
  }
}

void Tape::run_plan() {
  for (const Stage& stage : stages_) {
    if (stage.entry) {
      call(*stage.entry);
    } else {
      backend_of(stage.launches[0].device).run(stage.launches);
    }
    for (const size_t slot : stage.releases) slots_[slot].release();
  }
}

void Tape::note_launches(const Stage& stage) const {
  for (const Dispatch& launch : stage.launches) Recording::add(launch);
  if (stage.entry && !stage.entry->is_ours()) Recording::add(stage.entry->name().c_str(), device_);
}

void Tape::run() {
  TORCH_INTERNAL_ASSERT(asleep_.empty());
  const AsRecorded guard;
  notice_moves();
  if (c10::impl::TorchDispatchModeTLS::any_modes_set()) {
    // The mode, which may be another recording, has to see each op.
    forget_plan();
    call_all();
  } else if (!planned_) {
    forget_plan();
    Planner(*this).run();
    planned_ = true;
  } else {
    const auto launches = [](const Stage& stage) { return !stage.launches.empty(); };
    const auto first = std::find_if(stages_.begin(), stages_.end(), launches);
    if (first != stages_.end()) backend_of(first->launches[0].device).errors.raise_if_any();
    graph_ ? graph_->launch() : run_plan();
    for (const Stage& stage : stages_) note_launches(stage);
  }
}

std::vector<at::Tensor> Tape::replay() {
  run();
  std::vector<at::Tensor> outputs;
  for (const Entry::Result& output : outputs_)
    outputs.push_back(view_on(output.view.storage(), output.view));
  return outputs;
}

void Tape::forget_plan() {
  planned_ = false;
  graph_.reset();
  stages_.clear();
  operands_.clear();
  slots_.erase(slots_.begin() + recorded_views_.size(), slots_.end());
  for (size_t i = 0; i < slots_.size(); ++i) {
    slots_[i].views.resize(recorded_views_[i]);
    if (slots_[i].origin == Slot::MADE) slots_[i].release();
  }
}

// A graph holds addresses, and a launch is planned for its buffers' alignment.
void Tape::notice_moves() {
  for (size_t i = 0; i < addresses_.size(); ++i) {
    if (slots_[i].origin != Slot::OUTSIDE) continue;
    const c10::Storage& storage = slots_[i].storage();
    TORCH_CHECK(storage.nbytes() >= slots_[i].bytes,
                "a tensor that the recorded call uses has since lost its memory");
    if (std::exchange(addresses_[i], storage.data()) != storage.data()) planned_ = false;
  }
}

bool Tape::is_resizable(size_t input) const {
  for (const Entry& entry : entries_) {
    bool fits = true;
    const size_t uses = std::count(entry.uses.begin(), entry.uses.end(), input);
    for (size_t i = 0; uses > 0 && i < entry.arguments.size(); ++i) {
      with_tensors(entry.arguments[i], [&](const at::Tensor& tensor) {
        if (tensor.storage().is_alias_of(slots_[input].storage()))
          fits &= entry.is_ours() && same_layout(tensor, slots_[input].views[0]);
        return tensor;
      });
    }
    if (!fits) return false;
  }
  return true;
}

bool Tape::bind(const std::vector<at::Tensor>& inputs) {
  if (inputs.size() != inputs_) return false;
  for (size_t i = 0; i < inputs_; ++i)
    if (!same_layout(inputs[i], slots_[i].views[0]) && !is_resizable(i)) return false;
  for (size_t i = 0; i < inputs_; ++i) {
    const at::Tensor& input = inputs[i];
    slots_[i].assign(input.storage());
    slots_[i].bytes = input.storage().nbytes();
    if (same_layout(input, slots_[i].views[0])) continue;
    planned_ = false;
    for (const at::Tensor& view : slots_[i].views) {
      view.unsafeGetTensorImpl()->set_sizes_and_strides(input.sizes(), input.strides(),
                                                        input.storage_offset());
    }
  }
  return true;
}

void Tape::sleep() {
  if (!asleep_.empty()) return;
  for (size_t i = 0; i < slots_.size(); ++i) {
    if (slots_[i].origin != Slot::OUTSIDE) continue;
    if (i >= inputs_) asleep_.emplace_back(i, slots_[i].storage().getWeakStorageImpl());
    slots_[i].release();
  }
}

bool Tape::wake() {
  std::vector<c10::Storage> storages;
  for (const auto& [slot, weak] : asleep_)
    if (!storages.emplace_back(weak.lock())) return false;
  for (size_t i = 0; i < storages.size(); ++i) slots_[asleep_[i].first].assign(storages[i]);
  asleep_.clear();
  return true;
}

bool Tape::wants_graph() {
  if (!may_be_graph_ || graph_) return false;
  notice_moves();
  return planned_ && !c10::impl::TorchDispatchModeTLS::any_modes_set();
}

void Tape::make_graph() {
  const AsRecorded guard;
  graph_ = backend_of(device_).capture(device_, [&] { run_plan(); });
  may_be_graph_ = graph_ != nullptr;
  // A failed capture may have left memory of the pool in the slots.
  if (!graph_) forget_plan();
}

std::vector<std::string> Tape::other_ops() const {
  std::vector<std::string> names;
  for (const Entry& entry : entries_)
    if (!entry.is_ours() && !allocates(entry.name())) names.push_back(entry.name());
  return names;
}

} // namespace metaltile
