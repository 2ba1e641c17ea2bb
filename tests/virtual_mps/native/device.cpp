// What makes torch believe in an mps device: hooks, a guard, and torch's own ops, run on the CPU.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <unordered_set>

#include "device.h"
#include "memory.h"

namespace sim {
namespace {

using at::Tensor;
using c10::IntArrayRef;
using std::optional;

std::unordered_set<std::string> mps_ops;
const c10::Device DEVICE(c10::kMPS, 0);
const c10::DispatchKeySet KEYS(c10::DispatchKey::MPS);

struct Hooks : at::MPSHooksInterface {
  template <typename... Ignored>
  explicit Hooks(Ignored...) {}
  void init() const override {}
  bool hasMPS() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  bool isOnMacOSorNewer(unsigned major, unsigned minor) const override {
    return std::pair(major, minor) <= std::pair(14u, 0u);
  }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override {
    return at::detail::getDefaultCPUGenerator();
  }
  c10::Allocator* getMPSDeviceAllocator() const override { return allocator(); }
  void deviceSynchronize() const override { CommandBlock::refuse("a synchronisation"); }
  void emptyCache() const override {}
  size_t getCurrentAllocatedMemory() const override { return allocated_bytes(); }
  size_t getDriverAllocatedMemory() const override { return allocated_bytes(); }
  size_t getRecommendedMaxMemory() const override { return size_t(16) << 30; }
};

struct Guard : c10::impl::NoOpDeviceGuardImpl<c10::kMPS> {
  c10::Device exchangeDevice(c10::Device) const override { return DEVICE; }
  c10::Device getDevice() const override { return DEVICE; }
  c10::Stream getStream(c10::Device) const noexcept override { return stream(); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return stream(); }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(c10::DeviceIndex) const override {}
  static c10::Stream stream() { return c10::Stream(c10::Stream::DEFAULT, DEVICE); }
};

at::ScalarType supported(optional<at::ScalarType> given) {
  const at::ScalarType dtype = c10::dtype_or_default(given);
  TORCH_CHECK_TYPE(dtype != at::kDouble && dtype != at::kComplexDouble,
                   "virtual mps: like a Mac, this device has no float64");
  return dtype;
}

Tensor empty(IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout>,
             optional<c10::Device>, optional<bool>, optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, allocator(), KEYS, supported(dtype), format);
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<at::ScalarType> dtype,
                     optional<at::Layout>, optional<c10::Device>, optional<bool>) {
  return at::detail::empty_strided_generic(sizes, strides, allocator(), KEYS, supported(dtype));
}

// The same memory, as a CPU tensor.
Tensor on_cpu(const Tensor& t) {
  if (!t.is_mps()) return t;
  Tensor alias =
      at::from_blob(bytes_of(t).data(), t.sizes(), t.strides(), t.options().device(c10::kCPU));
  alias._set_neg(t.is_neg());
  return alias;
}

Tensor& copy(Tensor& target, const Tensor& source, bool) {
  CommandBlock::refuse("a copy");
  if (target.numel() > 0) on_cpu(target).copy_(on_cpu(source));
  return target;
}

const Tensor& resize(const Tensor& t, IntArrayRef sizes, optional<at::MemoryFormat>) {
  if (t.sizes() == sizes) return t;
  t.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  const size_t needed = (t.storage_offset() + t.numel()) * t.element_size();
  if (needed > t.storage().nbytes()) {
    TORCH_CHECK(t.storage().nbytes() == 0, "virtual mps: only an empty tensor can grow");
    t.storage().set_data_ptr_noswap(allocator()->allocate(needed));
    t.storage().unsafeGetStorageImpl()->set_nbytes(needed);
  }
  return t;
}

Tensor copy_and_resize(const Tensor& source, const Tensor& target) {
  Tensor resized = sim::resize(target, source.sizes(), {});
  return sim::copy(resized, source, false);
}

Tensor& set_storage(Tensor& t, c10::Storage storage, int64_t offset, IntArrayRef sizes,
                    IntArrayRef strides) {
  t.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  const auto contiguous = c10::contiguous_strides(sizes);
  t.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides.empty() ? contiguous : strides,
                                                 offset);
  return t;
}

void fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::string name = c10::toString(op.operator_name());
  CommandBlock::refuse(name);
  TORCH_CHECK_NOT_IMPLEMENTED(mps_ops.contains(name), "virtual mps: a Mac cannot run ", name,
                              " on MPS");
  // Torch's fallback would quietly accept the mixtures that a real device refuses.
  const bool takes_cpu_indices =
      name.starts_with("aten::index") || name.starts_with("aten::_index");
  for (const c10::IValue& value : torch::jit::last(*stack, op.schema().arguments().size())) {
    TORCH_CHECK(takes_cpu_indices || !value.isTensor() || !value.toTensor().defined() ||
                    value.toTensor().is_mps() || value.toTensor().dim() == 0,
                name, ": expected all tensors to be on mps");
  }
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

TORCH_LIBRARY_IMPL(aten, MPS, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("copy_", copy);
  m.impl("resize_", resize);
  m.impl("_copy_from_and_resize", copy_and_resize);
  m.impl("set_.source_Storage_storage_offset", set_storage);
  m.impl("set_.source_Storage", at::native::set_);
  m.impl("set_.source_Tensor", at::native::set_tensor_);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
}

TORCH_LIBRARY_IMPL(_, MPS, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>());
  c10::SetAllocator(c10::kMPS, allocator());
}

C10_REGISTER_GUARD_IMPL(MPS, Guard);

} // namespace

void allow_aten_ops(const std::vector<std::string>& names) {
  mps_ops.insert(names.begin(), names.end());
}

} // namespace sim

namespace at {
using MPSHooks = sim::Hooks;
REGISTER_MPS_HOOKS(MPSHooks);
} // namespace at
