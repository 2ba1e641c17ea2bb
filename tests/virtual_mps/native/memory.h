// The virtual device's memory. As on a Mac, a tensor's data pointer names a buffer and is no
// address.
#pragma once
#include <ATen/core/TensorBase.h>
#include <c10/core/Allocator.h>

#include <span>

namespace sim {

constexpr unsigned char POISON = 0xff; // NaN in every float type

c10::Allocator* allocator();
size_t allocated_bytes();

// From the tensor's first element to its last.
std::span<unsigned char> bytes_of(const at::TensorBase& tensor);

// Work that would wait on the stream's queue must not start from inside that queue.
struct CommandBlock {
  explicit CommandBlock(const std::string& kernel);
  ~CommandBlock();
  static bool is_open();
  static void refuse(std::string_view work);
};

} // namespace sim
