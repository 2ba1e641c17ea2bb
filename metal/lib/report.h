// How a kernel makes its call raise. csrc/runtime/errors.h is the host's side.
#pragma once
#include "target.h"

#include "params/report.h"

// `complaint` is the host's number for the message. Only one thread of a launch may call this.
INLINE void complain(device Report* report, uint complaint, int64_t value) {
  const uint64_t number = uint64_t(complaint) << 32;
  report->words[0] = number | (uint64_t(value) & 0xffffffffu);
  report->words[1] = number | (uint64_t(value) >> 32);
}
