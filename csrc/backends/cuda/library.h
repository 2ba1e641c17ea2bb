// NVIDIA's libraries are opened at run time, so that building needs no CUDA toolkit.
#pragma once
#include <c10/util/Exception.h>
#include <dlfcn.h>

#include <string>
#include <vector>

namespace metaltile::cuda {

class Library {
 public:
  explicit Library(const std::vector<std::string>& candidates) {
    std::string errors;
    for (const std::string& path : candidates) {
      if ((handle_ = dlopen(path.c_str(), RTLD_NOW))) return;
      errors += std::string("; ") + dlerror();
    }
    TORCH_CHECK(false, "torch_metaltile cannot load a CUDA library that it needs", errors);
  }

  // Each function that we use returns a status, which is 0 for success.
  template <typename... Args>
  auto function(const char* name) const {
    void* address = dlsym(handle_, name);
    TORCH_CHECK(address, "torch_metaltile: the CUDA library has no ", name);
    return reinterpret_cast<int (*)(Args...)>(address);
  }

 private:
  void* handle_ = nullptr;
};

} // namespace metaltile::cuda

// Declares a member that calls the function of this name in the member `library`.
#define CUDA_FUNCTION(name, ...) int (*name)(__VA_ARGS__) = library.function<__VA_ARGS__>(#name)
