// torch.ops.virtual_mps: how Python sets the device up, and how its own tests drive it.
#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include "backends/mps/bridge.h"
#include "device.h"
#include "shader.h"

namespace sim {
namespace {

void configure(std::string compiler, std::vector<std::string> aten_ops) {
  settings.compiler = std::move(compiler);
  allow_aten_ops(aten_ops);
}

// Binds each argument to the slot of its position: an mps tensor as a buffer, a CPU one as bytes.
void launch(std::string source, std::string name, c10::List<std::optional<at::Tensor>> arguments,
            int64_t threads, int64_t group_size, std::string misdeed) {
  const auto function = metaltile::mps::compile(source, name);
  function->runCommandBlock([&] {
    function->startEncoding();
    for (unsigned slot = 0; slot < arguments.size(); ++slot) {
      const std::optional<at::Tensor> tensor = arguments[slot];
      if (!tensor) continue;
      if (misdeed == "tensor op") tensor->neg_();
      if (tensor->is_mps() && misdeed != "data pointer") {
        function->setArg(slot, *tensor);
      } else {
        function->setArg(slot, tensor->const_data_ptr(), tensor->nbytes());
      }
    }
    function->dispatch(uint64_t(threads), uint64_t(group_size));
  });
}

TORCH_LIBRARY(virtual_mps, m) {
  m.def("configure", configure);
  m.def("launch", launch);
  m.def("limit_threads", [](int64_t limit) { settings.thread_limit = limit; });
  m.def("hold_back", hold_back);
  m.def("fail_command_buffer", [](std::string reason) { fail_command_buffer(reason); });
  m.def("commits", []() -> int64_t { return settings.commits; });
}

} // namespace
} // namespace sim
