#include "backends/backend.h"

#include <unordered_map>

namespace metaltile {
namespace {

Backend* backends[c10::COMPILE_TIME_MAX_DEVICE_TYPES] = {};

std::string source(const char* text, const char* entry, bool aligned) {
  return std::string(aligned ? "#define ALIGNED 1\n" : "#define ALIGNED 0\n") + text + entry;
}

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

const Variant& variant_named(std::string_view name) {
  static const auto* by_name = [] {
    auto* map = new std::unordered_map<std::string_view, const Variant*>;
    for (const Variant& variant : all_variants()) map->emplace(variant.name, &variant);
    return map;
  }();
  const auto found = by_name->find(name);
  TORCH_CHECK(found != by_name->end(), "torch_metaltile has no kernel variant ", name);
  return *found->second;
}

size_t form_index(const Variant& variant, bool aligned) {
  return 2 * (&variant - all_variants().data()) + aligned;
}

std::string mps_source(const Variant& variant, bool aligned) {
  return source(variant.family->mps_text, variant.mps_entry, aligned);
}

std::string cuda_source(const Variant& variant, bool aligned) {
  return source(variant.family->cuda_text, variant.cuda_entry, aligned);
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
