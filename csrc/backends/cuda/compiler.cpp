#include "backends/cuda/compiler.h"

#include <c10/util/ScopeExit.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <iterator>

#include "backends/cuda/library.h"

namespace metaltile::cuda {
namespace {

namespace fs = std::filesystem;

std::vector<std::string> nvrtc_candidates;
fs::path cache;

struct Nvrtc {
  Library library{nvrtc_candidates};
  CUDA_FUNCTION(nvrtcVersion, int*, int*);
  CUDA_FUNCTION(nvrtcCreateProgram, void**, const char*, const char*, int, void*, void*);
  CUDA_FUNCTION(nvrtcCompileProgram, void*, int, const char* const*);
  CUDA_FUNCTION(nvrtcGetProgramLogSize, void*, size_t*);
  CUDA_FUNCTION(nvrtcGetProgramLog, void*, char*);
  CUDA_FUNCTION(nvrtcGetCUBINSize, void*, size_t*);
  CUDA_FUNCTION(nvrtcGetCUBIN, void*, char*);
  CUDA_FUNCTION(nvrtcGetPTXSize, void*, size_t*);
  CUDA_FUNCTION(nvrtcGetPTX, void*, char*);
  CUDA_FUNCTION(nvrtcGetNumSupportedArchs, int*);
  CUDA_FUNCTION(nvrtcGetSupportedArchs, int*);
  CUDA_FUNCTION(nvrtcDestroyProgram, void**);
};

const Nvrtc& nvrtc() {
  static const Nvrtc instance;
  return instance;
}

// The newest architecture that NVRTC knows and that a GPU of this capability can run.
int nearest_known(int capability) {
  int count = 0, nearest = 0;
  nvrtc().nvrtcGetNumSupportedArchs(&count);
  std::vector<int> known(count);
  nvrtc().nvrtcGetSupportedArchs(known.data());
  for (int each : known)
    if (each <= capability) nearest = std::max(nearest, each);
  TORCH_CHECK(nearest > 0, "torch_metaltile: this GPU's compute capability, ", capability / 10, ".",
              capability % 10, ", is too old for the NVRTC of this torch");
  return nearest;
}

std::vector<std::string> options_for(int capability) {
  const int nearest = nearest_known(capability);
  // No contraction: the kernels write fma where they want one. 1097 is for Metal's attributes.
  return {c10::str("--gpu-architecture=", nearest == capability ? "sm_" : "compute_", nearest),
          "--std=c++17",
          "-default-device",
          "--fmad=false",
          "--prec-div=false",
          "--prec-sqrt=false",
          "--diag-suppress=1097"};
}

std::string digest(const std::string& text) {
  return std::to_string(std::hash<std::string>()(text));
}

// A file is its format's version and the digest of the code on one line, then the code.
std::string header_of(const std::string& code) {
  return "metaltile-cubin 1 " + digest(code);
}

// Empty if the file is missing or damaged.
std::string read_code(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::string header;
  std::getline(file, header);
  std::string code(std::istreambuf_iterator<char>(file), {});
  return header == header_of(code) ? code : "";
}

// A cache that cannot be written costs only a compilation in the next process.
void write_code(const fs::path& path, const std::string& code) {
  std::error_code ignored;
  fs::create_directories(path.parent_path(), ignored);
  const fs::path partial = path.string() + "." + std::to_string(getpid());
  std::ofstream(partial, std::ios::binary) << header_of(code) << '\n' << code;
  fs::rename(partial, path, ignored);
}

} // namespace

void configure(std::vector<std::string> nvrtc_paths, std::string cache_folder) {
  nvrtc_candidates = std::move(nvrtc_paths);
  cache = std::move(cache_folder);
}

std::string compile(const std::string& source, const std::string& name, int capability) {
  const Nvrtc& api = nvrtc();
  void* program = nullptr;
  const int created = api.nvrtcCreateProgram(&program, source.c_str(), name.c_str(), 0, 0, 0);
  TORCH_CHECK(created == 0, "NVRTC could not take ", name, ": error ", created);
  const auto destroy = c10::make_scope_exit([&] { api.nvrtcDestroyProgram(&program); });

  const std::vector<std::string> options = options_for(capability);
  std::vector<const char*> pointers;
  for (const std::string& option : options) pointers.push_back(option.c_str());
  const bool compiled = api.nvrtcCompileProgram(program, pointers.size(), pointers.data()) == 0;

  const auto output = [&](auto get_size, auto get) {
    size_t size = 0;
    get_size(program, &size);
    std::string text(size, '\0');
    get(program, text.data());
    return text;
  };
  TORCH_CHECK(compiled, "NVRTC could not compile ", name, ":\n",
              output(api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog).c_str());
  return nearest_known(capability) == capability ? output(api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN)
                                                 : output(api.nvrtcGetPTXSize, api.nvrtcGetPTX);
}

std::string compile_cached(const std::string& source, const std::string& name, int capability) {
  int major = 0, minor = 0;
  nvrtc().nvrtcVersion(&major, &minor);
  const std::string key =
      c10::str(major, ".", minor, c10::Join(" ", options_for(capability)), source);
  const fs::path path = cache / (name + "-" + digest(key) + ".cubin");
  std::string code = read_code(path);
  if (code.empty()) write_code(path, code = compile(source, name, capability));
  return code;
}

} // namespace metaltile::cuda
