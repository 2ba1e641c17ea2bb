// Writes the ops of one call onto a tape. torch_metaltile/capture decides which ops may be on it.
#pragma once
#include <unordered_map>

#include "replay/tape.h"

namespace metaltile {

class TapeWriter {
 public:
  // The inputs are the tensors that `Tape::bind` can replace. Each needs a storage of its own.
  explicit TapeWriter(const std::vector<at::Tensor>& inputs);

  // Makes `call`, which calls one op and gives the tensors that it returned, and notes that op.
  void add(const std::function<std::vector<at::Tensor>()>& call, bool is_random);
  // For a tensor that was just made of Python's numbers, and that nothing else can reach.
  void add_constant(const at::Tensor& tensor);
  // Whether the tensor will have its present values in every replay.
  bool is_constant(const at::Tensor& tensor) const;
  bool is_written(const at::Tensor& tensor) const;

  // Drops the ops that nothing depends on, and computes the constants.
  std::unique_ptr<Tape> finish(const std::vector<at::Tensor>& outputs);

 private:
  struct Facts {
    // Keeps the address from being used again, while the memory is freed as usual.
    c10::weak_intrusive_ptr<c10::StorageImpl> original;
    bool is_constant;
    bool has_values;
    bool is_written = false;
  };

  const Facts* facts_of(const at::Tensor& tensor) const;
  size_t new_slot(const at::Tensor& tensor, Slot::Origin origin);
  size_t slot_of(const at::Tensor& tensor, std::string_view user);
  void require_values(size_t slot, std::string_view user) const;
  void drop_unused(std::vector<bool> needed);

  size_t inputs_;
  std::vector<Slot> slots_;
  std::vector<Facts> facts_;
  std::unordered_map<const c10::StorageImpl*, size_t> numbers_;
  std::vector<Entry> entries_;
};

} // namespace metaltile
