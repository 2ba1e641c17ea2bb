// Compiled without ARC, as torch is.
#include "backends/mps/bridge.h"

#include <ATen/mps/MPSStream.h>
#include <Availability.h>
#include <Foundation/Foundation.h>
#include <Metal/Metal.h>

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

} // namespace

std::shared_ptr<MetalKernelFunction> compile(const std::string& source, const std::string& name) {
  @autoreleasepool {
    // Neither is ever released: a library borrows its options, and destroying one has crashed.
    static MTLCompileOptions* const options = new_options();
    auto* library = new at::native::mps::MetalShaderLibrary(source, 0, options);
    return library->getKernelFunction(name);
  }
}

void commit() {
  at::mps::getCurrentMPSStream()->synchronize(at::mps::SyncType::COMMIT);
}

} // namespace metaltile::mps
