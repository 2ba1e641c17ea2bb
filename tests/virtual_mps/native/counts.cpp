// The engine's counts, for counts.py.
#include <torch/library.h>

#include "engine.h"

TORCH_LIBRARY_FRAGMENT(virtual_mps, m) {
  m.def("start_counting", [](int64_t groups) { sim::start_counting(groups); });
  m.def("stop_counting", [] {
    std::vector<std::vector<int64_t>> launches;
    for (const sim::Counts& c : sim::stop_counting()) {
      launches.push_back({c.threads, c.group_size, c.threads_run, c.barriers, c.simd_operations,
                          c.accesses, c.masked});
    }
    return launches;
  });
}
