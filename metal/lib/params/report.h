#pragma once

// Memory that a kernel writes when it meets bad input, and that the host reads without waiting.
// Each word holds the number of a complaint above one half of the bad value. The host takes a
// report when both words hold the same number, so the order in which they arrive does not matter.
struct Report {
  uint64_t words[2];
};
