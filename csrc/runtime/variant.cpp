#include "runtime/variant.h"

#include <c10/util/Exception.h>
#include <c10/util/SmallVector.h>

#include <memory>
#include <unordered_map>

namespace metaltile {
namespace {

Catalogue* the_catalogue = nullptr;

std::mutex variants_mutex;
// A key is the kernel and its arguments, each followed by a null.
auto& variants = *new std::unordered_map<std::string, std::unique_ptr<Variant>>;

} // namespace

void set_catalogue(Catalogue* catalogue) {
  the_catalogue = catalogue;
}

Catalogue& catalogue() {
  TORCH_CHECK(the_catalogue, "the kernels of these ops need `import torch_metaltile`");
  return *the_catalogue;
}

const Variant& variant_of(std::string_view kernel, std::span<const std::string_view> arguments) {
  c10::SmallVector<char, 96> letters(kernel.begin(), kernel.end());
  letters.push_back(0);
  for (const std::string_view argument : arguments) {
    letters.append(argument.begin(), argument.end());
    letters.push_back(0);
  }
  const std::string_view key(letters.data(), letters.size());
  thread_local std::unordered_map<std::string_view, const Variant*> seen;
  if (const auto found = seen.find(key); found != seen.end()) return *found->second;

  std::unique_lock lock(variants_mutex);
  auto kept = variants.find(std::string(key));
  if (kept == variants.end()) {
    lock.unlock();
    auto described = std::make_unique<Variant>();
    described->kernel = kernel;
    described->arguments = std::vector<std::string>(arguments.begin(), arguments.end());
    catalogue().describe(*described);
    lock.lock();
    kept = variants.try_emplace(std::string(key), std::move(described)).first;
  }
  return *(seen[kept->first] = kept->second.get());
}

} // namespace metaltile
