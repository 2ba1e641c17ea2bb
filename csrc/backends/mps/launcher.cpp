// The MPS backend: encodes into torch's current stream. docs/apple.md has the rules that it keeps.
#include <mutex>

#include "backends/backend.h"
#include "backends/mps/bridge.h"
#include "layout.h"
#include "params/runs.h"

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

// Gives each copy-on-write output its own memory, and returns one output, or null if all are empty.
const at::TensorBase* prepare_outputs(const Dispatch& dispatch) {
  const at::TensorBase* output = nullptr;
  for (size_t i = 0; i < dispatch.buffers.size(); ++i) {
    if (!has_buffer(dispatch.buffers[i]) || !std::isupper(dispatch.variant.buffers[i])) continue;
    output = &dispatch.buffers[i];
    output->storage().mutable_data();
  }
  return output;
}

struct Encoding {
  const Dispatch* dispatch;
  MetalKernelFunction* function;
  // A slot left unbound would keep the previous op's buffer, so an output fills the unused ones.
  const at::TensorBase* stand_in;
};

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
            .strip_threads = SMALL_TILE_GROUP,
            .packed_rows = MPS_PACKED_ROWS,
            .run_codes = MPS_RUN_CODES,
            .packed_threads = 512 * SIMD_WIDTH};
  }

  // The storage's pointer is a Metal buffer object, which names the memory but is not its address.
  Place place(const at::TensorBase& tensor) override {
    return {tensor.storage().data(), uint64_t(tensor.storage_offset() * tensor.element_size())};
  }

  void prepare(const Variant& variant, bool aligned, c10::Device) override {
    function_of(variant, aligned);
  }

  // All in one command block, in which nothing may compile, allocate or call a torch op.
  void run(c10::ArrayRef<Dispatch> dispatches) override {
    c10::SmallVector<Encoding, 1> encodings;
    for (const Dispatch& dispatch : dispatches) {
      if (const at::TensorBase* output = prepare_outputs(dispatch))
        encodings.push_back({&dispatch, &checked_function(dispatch), output});
    }
    if (encodings.empty()) return;
    // Held through the launches, since a function object stores the encoder.
    std::lock_guard lock(mutex_);
    if (!report_.buffer) {
      report_ = new_shared_buffer(sizeof(Report));
      errors.watch(static_cast<Report*>(report_.contents));
    }
    encodings[0].function->runCommandBlock([&] {
      for (const Encoding& encoding : encodings) {
        encode(encoding);
        const bool is_last = &encoding == &encodings.back();
        // A replay ends with a commit, so that the GPU works while the host goes on.
        const bool submit = commit_is_due(*encoding.dispatch, is_last && encodings.size() > 1);
        if (submit || is_last) watch_command_buffer();
        if (submit) commit();
      }
    });
  }

  MetalKernelFunction& checked_function(const Dispatch& dispatch) {
    const std::string& name = dispatch.variant.name;
    const uint64_t threads = dispatch.groups * dispatch.threads;
    TORCH_CHECK(threads <= UINT32_MAX, name, ": Metal cannot run ", threads, " threads at once");
    MetalKernelFunction& function = function_of(dispatch.variant, dispatch.aligned);
    const uint64_t most = function.getMaxThreadsPerThreadgroup();
    TORCH_CHECK(dispatch.threads <= most, name, " needs ", dispatch.threads,
                " threads in a group, but this GPU allows it ", most);
    return function;
  }

  void encode(const Encoding& encoding) {
    const Dispatch& dispatch = *encoding.dispatch;
    MetalKernelFunction& function = *encoding.function;
    function.startEncoding();
    unsigned slot = 0;
    for (const at::TensorBase& tensor : dispatch.buffers) {
      if (dispatch.variant.buffers[slot] == REPORT) {
        bind(slot++, report_);
      } else {
        function.setArg(slot++, has_buffer(tensor) ? tensor : *encoding.stand_in);
      }
    }
    function.setArg(slot, dispatch.params, dispatch.params_size);
    function.dispatch(dispatch.groups * dispatch.threads, uint64_t(dispatch.threads));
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

  bool commit_is_due(const Dispatch& dispatch, bool anyway) {
    waiting_work_ += dispatch.groups * dispatch.group_work;
    if (++waiting_launches_ < LAUNCHES_IN_A_COMMIT && waiting_work_ < WORK_IN_A_COMMIT && !anyway)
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
