// Compiles kernel text with NVRTC, through a cache on disk.
#pragma once
#include <string>
#include <vector>

namespace metaltile::cuda {

// `nvrtc_paths` are tried in order, at the first compilation.
void configure(std::vector<std::string> nvrtc_paths, std::string cache_folder);

// Machine code for a compute capability such as 90. For a GPU that NVRTC does not know, it is
// PTX of the nearest architecture below, which the driver finishes.
std::string compile(const std::string& source, const std::string& name, int capability);
std::string compile_cached(const std::string& source, const std::string& name, int capability);

} // namespace metaltile::cuda
