// The CUDA backend: launches through the driver, on torch's current stream.
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>

#include <atomic>
#include <mutex>

#include "backends/backend.h"
#include "layout.h"
#include "params/runs.h"

namespace metaltile::cuda {
namespace {

// From the driver API's CUdevice_attribute, CUstreamCaptureMode and cuMemHostAlloc.
constexpr int MULTIPROCESSOR_COUNT = 16, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76;
constexpr int CAPTURE_MODE_RELAXED = 2;
constexpr unsigned HOST_MEMORY_PORTABLE = 1, HOST_MEMORY_MAPPED = 2;

// CUlaunchAttribute, as CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION: the kernel may start
// while the one before it runs. It then waits for that one itself; see metal/lib/cuda/target.h.
struct StartEarly {
  int id = 6;
  alignas(8) int value[16] = {1};
};

// CUlaunchConfig
struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  const StartEarly* attributes;
  unsigned attribute_count;
};

// The driver is opened at run time, so that building needs no CUDA toolkit.
void* driver_function(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  TORCH_CHECK(library, "torch_metaltile cannot load the CUDA driver, libcuda.so.1");
  void* address = dlsym(library, name);
  TORCH_CHECK(address, "torch_metaltile: the CUDA driver has no ", name);
  return address;
}

// Declares a member that calls the driver's function. Each returns a status, which is 0 for
// success.
#define CUDA_FUNCTION(name, ...) \
  int (*name)(__VA_ARGS__) = reinterpret_cast<int (*)(__VA_ARGS__)>(driver_function(#name))

struct Driver {
  CUDA_FUNCTION(cuInit, unsigned);
  CUDA_FUNCTION(cuGetErrorString, int, const char**);
  CUDA_FUNCTION(cuDeviceGet, int*, int);
  CUDA_FUNCTION(cuDeviceGetAttribute, int*, int, int);
  CUDA_FUNCTION(cuDevicePrimaryCtxRetain, void**, int);
  CUDA_FUNCTION(cuCtxGetCurrent, void**);
  CUDA_FUNCTION(cuCtxPushCurrent_v2, void*);
  CUDA_FUNCTION(cuCtxPopCurrent_v2, void**);
  CUDA_FUNCTION(cuMemHostAlloc, void**, size_t, unsigned);
  CUDA_FUNCTION(cuThreadExchangeStreamCaptureMode, int*);
  CUDA_FUNCTION(cuModuleLoadData, void**, const void*);
  CUDA_FUNCTION(cuModuleGetFunction, void**, void*, const char*);
  CUDA_FUNCTION(cuLaunchKernelEx, const LaunchConfig*, void*, void**, void**);
  CUDA_FUNCTION(cuDriverGetVersion, int*);
  CUDA_FUNCTION(cuStreamBeginCapture_v2, void*, int);
  CUDA_FUNCTION(cuStreamEndCapture, void*, void**);
  CUDA_FUNCTION(cuGraphInstantiateWithFlags, void**, void*, unsigned long long);
  CUDA_FUNCTION(cuGraphDestroy, void*);
  CUDA_FUNCTION(cuGraphLaunch, void*, void*);
  CUDA_FUNCTION(cuGraphExecDestroy, void*);
};

const Driver& driver() {
  static const Driver instance;
  return instance;
}

void check(int status, std::string_view subject) {
  if (status == 0) return;
  const char* reason = "unknown error";
  driver().cuGetErrorString(status, &reason);
  TORCH_CHECK(false, "torch_metaltile: CUDA failed on ", subject, ": ", reason);
}

// Makes a CUDA context current in a scope, and then restores the caller's own. A thread that had
// none, as autograd's may, keeps this one: cuBLAS would otherwise warn, and then set it.
class InContext {
 public:
  explicit InContext(void* context) {
    void* current = nullptr;
    check(driver().cuCtxGetCurrent(&current), "the context");
    pushed_ = current && current != context;
    if (current != context) check(driver().cuCtxPushCurrent_v2(context), "the context");
  }
  InContext(const InContext&) = delete;
  ~InContext() {
    void* ours = nullptr;
    if (pushed_) driver().cuCtxPopCurrent_v2(&ours);
  }

 private:
  bool pushed_;
};

// Allows loading and allocating in a scope, even while a CUDA graph is being captured, since a
// kernel's first use may come then.
class DespiteCapture {
 public:
  DespiteCapture() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }
  DespiteCapture(const DespiteCapture&) = delete;
  ~DespiteCapture() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }

 private:
  int mode_ = CAPTURE_MODE_RELAXED;
};

// Allocates the error report in pinned host memory, which every GPU reaches at the host's address.
Report* new_report() {
  const DespiteCapture allowed;
  void* memory = nullptr;
  check(driver().cuMemHostAlloc(&memory, sizeof(Report), HOST_MEMORY_PORTABLE | HOST_MEMORY_MAPPED),
        "pinned memory");
  return static_cast<Report*>(memory);
}

class Gpu {
 public:
  explicit Gpu(int index) {
    check(driver().cuInit(0), "start-up");
    check(driver().cuDeviceGet(&device_, index), "the device");
    check(driver().cuDevicePrimaryCtxRetain(&context, device_), "the context");
    multiprocessors = attribute(MULTIPROCESSOR_COUNT);
    capability = 10 * attribute(CAPABILITY_MAJOR) + attribute(CAPABILITY_MINOR);
    int version = 0;
    check(driver().cuDriverGetVersion(&version), "start-up");
    // Graphs have had such launches since CUDA 12.3.
    starts_early = capability >= 90 && version >= 12030;
  }

  void* function(const Variant& variant, bool aligned) {
    return functions_.get(variant, aligned, [&] { return load(variant, aligned); });
  }

  void* context = nullptr;
  uint32_t multiprocessors;
  int capability;
  bool starts_early;

 private:
  int attribute(int which) const {
    int value = 0;
    check(driver().cuDeviceGetAttribute(&value, which, device_), "the device");
    return value;
  }

  void* load(const Variant& variant, bool aligned) const {
    const std::string code = catalogue().cuda_code(variant, aligned, capability);
    const DespiteCapture allowed;
    void *module = nullptr, *function = nullptr;
    check(driver().cuModuleLoadData(&module, code.data()), variant.name);
    check(driver().cuModuleGetFunction(&function, module, variant.name.c_str()), variant.name);
    return function;
  }

  int device_ = 0;
  Loaded<void*> functions_;
};

void* current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(device).native_handle();
}

class CudaGraph : public Graph {
 public:
  CudaGraph(void* executable, void* context, c10::Device device)
      : executable_(executable), context_(context), device_(device) {}
  CudaGraph(const CudaGraph&) = delete;
  ~CudaGraph() override { driver().cuGraphExecDestroy(executable_); }

  void launch() override {
    const InContext inside(context_);
    check(driver().cuGraphLaunch(executable_, current_stream(device_)), "a graph");
  }

 private:
  void *executable_, *context_;
  c10::Device device_;
};

class CudaBackend : public Backend {
  Traits traits(c10::Device device) override {
    return {.simd_width = 32,
            .pack_elements_16 = 8,
            .pack_elements_32 = 4,
            .row_elements = UINT32_MAX,
            .resident_groups = 4 * gpu(device).multiprocessors,
            .tile_rows = 16,
            .key_tile_size = 2,
            .least_tiled_tokens = gpu(device).capability >= 80 ? 3 : UINT32_MAX,
            .strip_threads = MAX_THREADS,
            .packed_rows = CUDA_PACKED_ROWS,
            .run_codes = CUDA_RUN_CODES,
            .packed_threads = CUDA_PACKED_THREADS * gpu(device).multiprocessors};
  }

  void prepare(const Variant& variant, bool aligned, c10::Device device) override {
    if (!device.has_index()) device = c10::impl::VirtualGuardImpl(c10::kCUDA).getDevice();
    Gpu& current = gpu(device);
    const InContext inside(current.context);
    current.function(variant, aligned);
  }

  void run(c10::ArrayRef<Dispatch> dispatches) override {
    static const StartEarly early;
    Gpu& current = gpu(dispatches[0].device);
    const InContext inside(current.context);
    void* stream = current_stream(dispatches[0].device);
    for (const Dispatch& dispatch : dispatches) {
      void* function = current.function(dispatch.variant, dispatch.aligned);
      const size_t count = dispatch.buffers.size();
      c10::SmallVector<void*, 32> addresses(count), arguments(count + 1);
      for (size_t i = 0; i < count; ++i) {
        addresses[i] = address_of(dispatch, i, report_);
        arguments[i] = &addresses[i];
      }
      arguments[count] = const_cast<void*>(dispatch.params);
      const bool follows = current.starts_early && &dispatch != dispatches.begin();
      const LaunchConfig config{
          {unsigned(dispatch.groups), 1, 1}, {dispatch.threads, 1, 1}, 0, stream, &early, follows};
      check(driver().cuLaunchKernelEx(&config, function, arguments.data(), nullptr),
            dispatch.variant.name);
    }
  }

  // Not with torch's CUDAGraph, during whose capture no other thread may draw random numbers.
  std::unique_ptr<Graph> capture(c10::Device device, c10::function_ref<void()> work) override {
    void *context = gpu(device).context, *stream = current_stream(device);
    const InContext inside(context);
    if (driver().cuStreamBeginCapture_v2(stream, CAPTURE_MODE_RELAXED) != 0) return nullptr;
    bool whole = true;
    try {
      work();
    } catch (const std::exception&) {
      whole = false; // as when an op waits for the device
    }
    void *graph = nullptr, *executable = nullptr;
    if (driver().cuStreamEndCapture(stream, &graph) != 0) return nullptr;
    whole = whole && driver().cuGraphInstantiateWithFlags(&executable, graph, 0) == 0;
    driver().cuGraphDestroy(graph);
    return whole ? std::make_unique<CudaGraph>(executable, context, device) : nullptr;
  }

  Gpu& gpu(c10::Device device) {
    std::atomic<Gpu*>& slot = gpus_[device.index()];
    if (Gpu* known = slot.load()) return *known;
    std::lock_guard lock(mutex_);
    if (slot.load()) return *slot;
    auto added = std::make_unique<Gpu>(device.index());
    if (!report_) {
      const InContext inside(added->context);
      errors.watch(report_ = new_report());
    }
    slot = added.release();
    return *slot;
  }

  Report* report_ = nullptr;
  std::mutex mutex_;
  std::atomic<Gpu*> gpus_[std::numeric_limits<c10::DeviceIndex>::max() + 1] = {};
};

const bool registered = register_backend(c10::kCUDA, new CudaBackend);

} // namespace
} // namespace metaltile::cuda
