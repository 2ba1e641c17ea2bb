#include "replay/writer.h"

#include "replay/observer.h"

namespace metaltile {
namespace {

// An op from elsewhere may have effects that its schema does not show.
bool is_transparent(const Entry& entry) {
  return !entry.is_random && (entry.is_ours() || entry.name().starts_with("aten::"));
}

} // namespace

TapeWriter::TapeWriter(const std::vector<at::Tensor>& inputs) : inputs_(inputs.size()) {
  for (const at::Tensor& input : inputs) {
    TORCH_INTERNAL_ASSERT(!facts_of(input));
    slots_[new_slot(input, Slot::OUTSIDE)].new_view(input);
  }
}

const TapeWriter::Facts* TapeWriter::facts_of(const at::Tensor& tensor) const {
  if (!tensor.has_storage()) return nullptr;
  const auto found = numbers_.find(tensor.storage().unsafeGetStorageImpl());
  return found == numbers_.end() ? nullptr : &facts_[found->second];
}

size_t TapeWriter::new_slot(const at::Tensor& tensor, Slot::Origin origin) {
  slots_.emplace_back(origin, tensor.storage());
  facts_.push_back({tensor.storage().getWeakStorageImpl(), origin == Slot::CONSTANT, true});
  return numbers_[tensor.storage().unsafeGetStorageImpl()] = slots_.size() - 1;
}

size_t TapeWriter::slot_of(const at::Tensor& tensor, std::string_view user) {
  const Facts* facts = facts_of(tensor);
  const size_t slot = facts ? facts - facts_.data() : new_slot(tensor, Slot::OUTSIDE);
  TORCH_CHECK(slots_[slot].bytes == tensor.storage().nbytes(), user,
              " uses a tensor whose storage was resized");
  return slot;
}

void TapeWriter::require_values(size_t slot, std::string_view user) const {
  TORCH_CHECK(facts_[slot].has_values || slots_[slot].bytes == 0, user,
              " has a tensor that no op has written, as happens when a kernel is launched without "
              "torch's dispatcher");
}

void TapeWriter::add_constant(const at::Tensor& tensor) {
  if (!facts_of(tensor)) new_slot(tensor, Slot::CONSTANT);
}

bool TapeWriter::is_constant(const at::Tensor& tensor) const {
  const Facts* facts = facts_of(tensor);
  return facts && facts->is_constant;
}

bool TapeWriter::is_written(const at::Tensor& tensor) const {
  const Facts* facts = facts_of(tensor);
  return facts && facts->is_written;
}

void TapeWriter::add(const std::function<std::vector<at::Tensor>()>& call, bool is_random) {
  std::optional<Entry> seen;
  const std::vector<at::Tensor> results = [&] {
    const Observer observer([&](const at::RecordFunction& op) {
      if (seen) return;
      seen = Entry{*c10::Dispatcher::singleton().findOp(*op.operator_name()),
                   torch::jit::Stack(op.inputs().begin(), op.inputs().end())};
    });
    return call();
  }();
  TORCH_INTERNAL_ASSERT(seen);
  Entry entry = std::move(*seen);
  entry.is_random = is_random;
  const std::string& name = entry.name();

  bool constant = is_transparent(entry) && !allocates(name);
  for (size_t i = 0; i < entry.arguments.size(); ++i) {
    const c10::AliasInfo* alias = entry.op.schema().arguments()[i].alias_info();
    const bool writes = alias && alias->isWrite();
    entry.arguments[i] = with_tensors(entry.arguments[i], [&](const at::Tensor& tensor) {
      if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor;
      const size_t slot = entry.uses.emplace_back(slot_of(tensor, name));
      if (writes) entry.writes.push_back(slot);
      if (!writes && !allocates(name)) require_values(slot, name);
      constant = constant && !writes && facts_[slot].is_constant;
      return slots_[slot].new_view(tensor);
    });
  }
  for (const size_t slot : entry.writes) facts_[slot] = {facts_[slot].original, false, true, true};
  for (size_t i = 0; i < results.size(); ++i) {
    if (facts_of(results[i])) continue;
    const size_t slot = new_slot(results[i], Slot::MADE);
    facts_[slot].is_constant = constant;
    facts_[slot].has_values = !allocates(name);
    entry.results.push_back({i, slot, slots_[slot].new_view(results[i])});
  }
  const bool only_views = !results.empty() && entry.results.empty() && entry.writes.empty();
  if (!only_views) entries_.push_back(std::move(entry));
}

void TapeWriter::drop_unused(std::vector<bool> needed) {
  std::vector<Entry> kept;
  for (auto entry = entries_.rbegin(); entry != entries_.rend(); ++entry) {
    // An op without results or writes is a check.
    bool matters = !is_transparent(*entry) || (entry->results.empty() && entry->writes.empty());
    for (const size_t slot : entry->writes)
      matters = matters || needed[slot] || slots_[slot].origin == Slot::OUTSIDE;
    for (const Entry::Result& result : entry->results) matters = matters || needed[result.slot];
    if (!matters) continue;
    // Attention also returns its seed, on the CPU unless a graph is being captured.
    std::erase_if(entry->results,
                  [&](const Entry::Result& result) { return !needed[result.slot]; });
    for (const size_t slot : entry->uses) needed[slot] = true;
    kept.push_back(std::move(*entry));
  }
  entries_.assign(std::move_iterator(kept.rbegin()), std::move_iterator(kept.rend()));
  for (size_t slot = 0; slot < slots_.size(); ++slot) {
    if (needed[slot] || slot < inputs_) continue;
    slots_[slot].origin = Slot::MADE;
    slots_[slot].release();
  }
}

std::unique_ptr<Tape> TapeWriter::finish(const std::vector<at::Tensor>& outputs) {
  std::vector<Entry::Result> results;
  for (const at::Tensor& output : outputs) {
    const size_t slot = slot_of(output, "the result");
    require_values(slot, "the result");
    results.push_back({results.size(), slot, slots_[slot].new_view(output)});
  }
  std::vector<bool> needed(slots_.size());
  for (const Entry::Result& result : results) needed[result.slot] = true;
  drop_unused(std::move(needed));

  // What was a constant when it was read is none if it is written later, nor is what came of it.
  std::vector<Entry> once, always;
  for (Entry& entry : entries_) {
    bool constant = !entry.results.empty();
    for (const Entry::Result& made : entry.results) constant &= facts_[made.slot].is_constant;
    for (const size_t slot : entry.uses) constant &= slots_[slot].origin == Slot::CONSTANT;
    for (const Entry::Result& made : entry.results)
      if (constant) slots_[made.slot].origin = Slot::CONSTANT;
    (constant ? once : always).push_back(std::move(entry));
  }
  return std::make_unique<Tape>(std::move(slots_), inputs_, once, std::move(always),
                                std::move(results));
}

} // namespace metaltile
