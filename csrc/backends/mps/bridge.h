// The part of the MPS backend that needs Objective-C.
#pragma once
#include <ATen/native/mps/MetalShaderLibrary.h>

#include <memory>
#include <string>

namespace metaltile::mps {

using at::native::mps::MetalKernelFunction;

// Compiles `source` as MSL 3.1 with safe maths, whatever torch's own settings are.
std::shared_ptr<MetalKernelFunction> compile(const std::string& source, const std::string& name);

// Submits what is encoded on the current stream, without waiting. Only inside a command block.
void commit();

} // namespace metaltile::mps
