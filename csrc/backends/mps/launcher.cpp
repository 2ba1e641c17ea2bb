// The MPS backend: encodes into torch's current stream. docs/apple.md has the rules that it keeps.
#include <mutex>

#include "backends/backend.h"
#include "backends/mps/bridge.h"
#include "layout.h"

namespace metaltile::mps {
namespace {

constexpr uint32_t SIMD_WIDTH = 32;

// The command buffer is committed after this many launches or elements of work: the GPU idles until
// a commit, and its watchdog limits the time of a whole command buffer.
constexpr uint32_t LAUNCHES_IN_A_COMMIT = 32;
constexpr uint64_t WORK_IN_A_COMMIT = uint64_t(1) << 28;

bool has_buffer(const at::TensorBase& tensor) {
  return tensor.defined() && tensor.numel() > 0;
}

class MpsBackend : public Backend {
  Traits traits(c10::Device) override {
    return {.simd_width = SIMD_WIDTH,
            .pack_elements_16 = 4,
            .pack_elements_32 = 4,
            .row_elements = 4,
            .resident_groups = 256,
            .tile_rows = 8,
            .key_tile_size = 1,
            .simd_group_matvec = true,
            .slice_work = WORK_IN_A_COMMIT,
            .least_tiled_tokens = 6,
            .strip_threads = SMALL_TILE_GROUP};
  }

  // The storage's pointer is a Metal buffer object, which names the memory but is not its address.
  Place place(const at::TensorBase& tensor) override {
    return {tensor.storage().data(), uint64_t(tensor.storage_offset() * tensor.element_size())};
  }

  void prepare(const Variant& variant, bool aligned, c10::Device) override {
    function_of(variant, aligned);
  }

  void run(const Dispatch& dispatch) override {
    const std::string& name = dispatch.variant.name;
    const uint64_t threads = dispatch.groups * dispatch.threads;
    TORCH_CHECK(threads <= UINT32_MAX, name, ": Metal cannot run ", threads, " threads at once");
    // A slot left unbound would keep the previous op's buffer, so an output fills the unused ones.
    const at::TensorBase* stand_in = nullptr;
    for (size_t i = 0; i < dispatch.buffers.size(); ++i) {
      if (!has_buffer(dispatch.buffers[i]) || !std::isupper(dispatch.variant.buffers[i])) continue;
      stand_in = &dispatch.buffers[i];
      // Gives a copy-on-write tensor its own memory now, since the command block below may not.
      stand_in->storage().mutable_data();
    }
    if (!stand_in) return;

    MetalKernelFunction& function = function_of(dispatch.variant, dispatch.aligned);
    // Held through the launch, since the function object stores the encoder.
    std::lock_guard lock(mutex_);
    const uint64_t most = function.getMaxThreadsPerThreadgroup();
    TORCH_CHECK(dispatch.threads <= most, name, " needs ", dispatch.threads,
                " threads in a group, but this GPU allows it ", most);
    if (!report_.buffer) {
      report_ = new_shared_buffer(sizeof(Report));
      errors.watch(static_cast<Report*>(report_.contents));
    }
    const bool submit = commit_is_due(dispatch);
    function.runCommandBlock([&] {
      function.startEncoding();
      unsigned slot = 0;
      for (const at::TensorBase& tensor : dispatch.buffers) {
        if (dispatch.variant.buffers[slot] == REPORT) {
          bind(slot++, report_);
        } else {
          function.setArg(slot++, has_buffer(tensor) ? tensor : *stand_in);
        }
      }
      function.setArg(slot, dispatch.params, dispatch.params_size);
      function.dispatch(threads, uint64_t(dispatch.threads));
      watch_command_buffer();
      if (submit) commit();
    });
  }

  MetalKernelFunction& function_of(const Variant& variant, bool aligned) {
    return *functions_.get(variant, aligned, [&] {
      const std::string source = catalogue().mps_source(variant, aligned);
      std::shared_ptr<MetalKernelFunction> function;
      catalogue().wait_for_mps(variant, [&] {
        std::lock_guard lock(compiler_mutex_);
        function = compile(source, variant.name);
      });
      const uint64_t width = function->getThreadExecutionWidth();
      TORCH_CHECK(width == SIMD_WIDTH, variant.name, " needs Apple silicon's SIMD groups of ",
                  SIMD_WIDTH, ", but this GPU's have ", width, " threads");
      return function;
    });
  }

  bool commit_is_due(const Dispatch& dispatch) {
    waiting_work_ += dispatch.groups * dispatch.group_work;
    if (++waiting_launches_ < LAUNCHES_IN_A_COMMIT && waiting_work_ < WORK_IN_A_COMMIT)
      return false;
    waiting_launches_ = waiting_work_ = 0;
    return true;
  }

  std::mutex mutex_, compiler_mutex_;
  Loaded<std::shared_ptr<MetalKernelFunction>> functions_;
  SharedBuffer report_;
  uint64_t waiting_launches_ = 0;
  uint64_t waiting_work_ = 0;
};

Backend* const backend = new MpsBackend;
const bool registered = register_backend(c10::kMPS, backend);

} // namespace

void command_buffer_failed(const char* reason) {
  backend->errors.post(c10::str(
      "torch_metaltile: a Metal command buffer failed, so its results are not valid: ", reason));
}

} // namespace metaltile::mps
