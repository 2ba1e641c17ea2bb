// The part of the MPS backend that needs Objective-C.
#pragma once
#include <ATen/native/mps/MetalShaderLibrary.h>

#include <memory>
#include <string>

namespace metaltile::mps {

using at::native::mps::MetalKernelFunction;

// Compiles `source` as MSL 3.1 with safe maths, whatever torch's own settings are.
std::shared_ptr<MetalKernelFunction> compile(const std::string& source, const std::string& name);

// A Metal buffer that the host reaches too. It is never released.
struct SharedBuffer {
  void* buffer = nullptr;
  void* contents = nullptr;
};
SharedBuffer new_shared_buffer(size_t size);

// The launcher defines this, and the bridge calls it on one of Metal's threads.
void command_buffer_failed(const char* reason);

// The rest act on the current stream, and only inside a command block.

void bind(unsigned slot, SharedBuffer shared);
// Has `command_buffer_failed` called, once, if the command buffer being encoded fails.
void watch_command_buffer();
// Submits what is encoded, without waiting.
void commit();

} // namespace metaltile::mps
