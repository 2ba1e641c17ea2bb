// What the ops see of a device: it runs one kernel variant on a grid.
#pragma once
#include <ATen/core/TensorBase.h>
#include <c10/util/FunctionRef.h>

#include <cctype>

#include "runtime/errors.h"
#include "runtime/variant.h"

namespace metaltile {

// What a launch plan needs to know of a device.
struct Traits {
  uint32_t simd_width;       // 1 where a group is one thread
  uint32_t pack_elements_16; // in a pack of 16-bit numbers
  uint32_t pack_elements_32;
  uint32_t row_elements; // the most that a thread of a reduction should take, if it has the choice
  uint32_t resident_groups;         // enough to fill the device
  uint32_t tile_rows;               // see metal/lib/tile.h
  uint32_t key_tile_size;           // of untuned attention
  bool simd_group_matvec = false;   // one SIMD group takes whole rows of a matrix-vector product
  uint64_t slice_work = UINT64_MAX; // the most for one launch, where a watchdog times them
  // From this many tokens on, 16-bit linear layers take matrix tiles. See metal/lib/strips.h.
  uint32_t least_tiled_tokens = UINT32_MAX;
  uint32_t strip_threads = 1; // STRIP_THREADS there
  // Of a matrix-vector product with packed weights. See metal/lib/params/runs.h.
  uint32_t packed_rows;
  uint32_t run_codes;
  uint32_t packed_threads = 1; // that it should have in all
};

struct Dispatch {
  const Variant& variant;
  c10::Device device;
  c10::ArrayRef<at::TensorBase> buffers; // undefined where an optional one is absent
  const void* params;
  size_t params_size;
  uint64_t groups;
  uint32_t threads;    // in a group
  uint64_t group_work; // about the elements that a group handles
  bool aligned;        // see `Slot` in metal/lib/slot.h
};

// Where a tensor starts: at an offset from `buffer`, which is null if the offset is an address.
struct Place {
  const void* buffer;
  uint64_t offset;
};

// Work that a device has captured, and runs again with one call.
class Graph {
 public:
  virtual ~Graph() = default;
  // On the current stream.
  virtual void launch() = 0;
};

class METALTILE_API Backend {
 public:
  virtual ~Backend() = default;
  virtual Traits traits(c10::Device device) = 0;
  virtual Place place(const at::TensorBase& tensor);
  // Compiles the variant, if it has not been.
  virtual void prepare(const Variant& variant, bool aligned, c10::Device device) = 0;
  // Runs the dispatches, which are all for one device, one after another.
  virtual void run(c10::ArrayRef<Dispatch> dispatches) = 0;
  // Captures what `work` puts on the current stream, in place of running it. Null if it cannot.
  virtual std::unique_ptr<Graph> capture(c10::Device, c10::function_ref<void()> work) {
    return nullptr;
  }

  DeferredErrors errors;
};

// Backends are never destroyed: releasing GPU objects at exit has crashed.
METALTILE_API bool register_backend(c10::DeviceType type, Backend* backend);
Backend& backend_of(c10::Device device);

// The address of buffer i, on a device that has addresses.
void* address_of(const Dispatch& dispatch, size_t i, Report* report);

} // namespace metaltile
