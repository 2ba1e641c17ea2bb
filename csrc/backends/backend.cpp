#include "backends/backend.h"

namespace metaltile {
namespace {

Backend* backends[c10::COMPILE_TIME_MAX_DEVICE_TYPES] = {};

} // namespace

Place Backend::place(const at::TensorBase& tensor) {
  return {nullptr, reinterpret_cast<uint64_t>(tensor.const_data_ptr())};
}

bool register_backend(c10::DeviceType type, Backend* backend) {
  backends[static_cast<int>(type)] = backend;
  return true;
}

Backend& backend_of(c10::Device device) {
  Backend* backend = backends[static_cast<int>(device.type())];
  TORCH_CHECK_NOT_IMPLEMENTED(backend, "this build of torch_metaltile cannot run on ", device);
  return *backend;
}

void* address_of(const Dispatch& dispatch, size_t i, Report* report) {
  if (dispatch.variant.buffers[i] == REPORT) return report;
  const at::TensorBase& tensor = dispatch.buffers[i];
  if (!tensor.defined()) return nullptr;
  // Asking for a mutable pointer gives a copy-on-write tensor its own memory.
  const bool written = std::isupper(dispatch.variant.buffers[i]);
  return written ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr());
}

} // namespace metaltile
