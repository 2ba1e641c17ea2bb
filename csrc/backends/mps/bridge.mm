// The Objective-C calls of the MPS backend. Compiled without automatic reference counting, as torch
// is.
#include "backends/mps/bridge.h"

#include <ATen/mps/MPSStream.h>
#include <Availability.h>
#include <Foundation/Foundation.h>
#include <Metal/Metal.h>

#include <atomic>

namespace metaltile::mps {
namespace {

MTLCompileOptions* new_options() {
  MTLCompileOptions* options = [MTLCompileOptions new];
  [options setLanguageVersion:MTLLanguageVersion3_1];
#if __MAC_OS_X_VERSION_MAX_ALLOWED >= 150000
  if (@available(macOS 15.0, *)) {
    [options setMathMode:MTLMathModeSafe];
    [options setMathFloatingPointFunctions:MTLMathFloatingPointFunctionsPrecise];
    return options;
  }
#endif
  C10_DIAGNOSTIC_PUSH_AND_IGNORED_IF_DEFINED("-Wdeprecated-declarations")
  [options setFastMathEnabled:NO];
  C10_DIAGNOSTIC_POP()
  return options;
}

// Reports a failed command buffer once, though it calls this for each of our launches in it.
void on_completion(id<MTLCommandBuffer> buffer) {
  NSError* error = [buffer error];
  if (!error) return;
  // Retained, so that no later buffer can have its address.
  static std::atomic<void*> last_failed{nullptr};
  id<MTLCommandBuffer> before = (id<MTLCommandBuffer>)last_failed.exchange([buffer retain]);
  @autoreleasepool {
    if (before != buffer) command_buffer_failed([[error localizedDescription] UTF8String]);
    [before release];
  }
}

} // namespace

std::shared_ptr<MetalKernelFunction> compile(const std::string& source, const std::string& name) {
  @autoreleasepool {
    // Neither is ever released: a library borrows its options, and destroying one has crashed.
    static MTLCompileOptions* const options = new_options();
    auto* library = new at::native::mps::MetalShaderLibrary(source, 0, options);
    return library->getKernelFunction(name);
  }
}

SharedBuffer new_shared_buffer(size_t size) {
  id<MTLDevice> device = at::mps::getCurrentMPSStream()->device();
  id<MTLBuffer> buffer = [device newBufferWithLength:size options:MTLResourceStorageModeShared];
  TORCH_CHECK(buffer, "torch_metaltile: Metal could not allocate ", size, " bytes");
  return {buffer, [buffer contents]};
}

void bind(unsigned slot, SharedBuffer shared) {
  id<MTLComputeCommandEncoder> encoder = at::mps::getCurrentMPSStream()->commandEncoder();
  [encoder setBuffer:(id<MTLBuffer>)shared.buffer offset:0 atIndex:slot];
}

// Not through MPSStream::addCompletedHandler, which would deadlock: it waits for the stream's
// queue, on which the caller's command block is running.
void watch_command_buffer() {
  MPSCommandBuffer* buffer = at::mps::getCurrentMPSStream()->commandBuffer();
  [buffer addCompletedHandler:^(id<MTLCommandBuffer> completed) {
    on_completion(completed);
  }];
}

void commit() {
  at::mps::getCurrentMPSStream()->synchronize(at::mps::SyncType::COMMIT);
}

} // namespace metaltile::mps
