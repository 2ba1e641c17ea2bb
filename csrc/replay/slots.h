// The memory of a tape. A slot stands for one storage of the recorded call, and the tape's tensors
// are views of slots. Giving a slot other memory moves all its views, so view ops need no replay.
#pragma once
#include "ops/common/prelude.h"

namespace metaltile {

// A new tensor with the shape, strides, offset and dtype of `like`.
inline at::Tensor view_on(c10::Storage storage, const at::TensorBase& like) {
  at::Tensor view =
      at::detail::make_tensor<c10::TensorImpl>(std::move(storage), like.key_set(), like.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(),
                                                    like.storage_offset());
  return view;
}

inline bool same_layout(const at::TensorBase& a, const at::TensorBase& b) {
  if (a.sizes() != b.sizes() || a.dtype() != b.dtype() || a.device() != b.device()) return false;
  for (int64_t d = 0; d < a.dim(); ++d)
    if (a.size(d) > 1 && a.stride(d) != b.stride(d)) return a.numel() == 0;
  return a.storage_offset() == b.storage_offset();
}

class Slot {
 public:
  enum Origin {
    OUTSIDE,  // it was there before the call: an input, a weight
    CONSTANT, // the call computes it from nothing that can change
    MADE,     // an op of the tape returns it
  };

  Slot(Origin origin, const c10::Storage& storage)
      : origin(origin),
        bytes(storage.nbytes()),
        nothing_(c10::Storage::use_byte_size_t(), 0, at::DataPtr(nullptr, storage.device())),
        storage_(origin == MADE ? nothing_ : storage) {}

  const c10::Storage& storage() const { return storage_; }
  at::Tensor new_view(const at::TensorBase& like) {
    return views.emplace_back(view_on(storage_, like));
  }
  void assign(const c10::Storage& storage) {
    storage_ = storage;
    for (const at::Tensor& view : views)
      view.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
  }
  void release() { assign(nothing_); }

  Origin origin;
  size_t bytes;
  std::vector<at::Tensor> views;

 private:
  c10::Storage nothing_, storage_;
};

// Users' ops count, since they plan and launch as the package's own do.
inline bool names_our_op(std::string_view name) {
  return name.starts_with("metaltile::") || name.starts_with("metaltile_user::");
}

// A call of an op through the dispatcher. Its tensors are views of the slots that it lists.
struct Entry {
  c10::OperatorHandle op;
  torch::jit::Stack arguments;
  std::vector<size_t> uses, writes;
  struct Result {
    size_t position; // among the tensors that the op returns
    size_t slot;
    at::Tensor view;
  };
  std::vector<Result> results;
  bool is_random;

  const std::string& name() const { return op.operator_name().name; }
  bool is_ours() const { return names_our_op(name()); }
};

// Whether the op only allocates, as `empty` and its kin do.
inline bool allocates(std::string_view name) {
  return name.starts_with("aten::empty") || name.starts_with("aten::new_empty");
}

// The value with `change` applied to each tensor in it, lists included.
template <typename Change>
c10::IValue with_tensors(const c10::IValue& value, Change change) {
  if (value.isTensor() && value.toTensor().defined()) return change(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) list.push_back(with_tensors(item, change));
  return list;
}

} // namespace metaltile
