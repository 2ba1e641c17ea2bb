// The runs of strips.h, on the targets that multiply floats: a run is the pack itself.
#pragma once

template <typename T, typename P>
using Run = P;

template <typename T, typename P>
INLINE P as_run(P pack) {
  return pack;
}

template <typename P>
INLINE P as_pack(P run) {
  return run;
}

template <typename P, typename T>
INLINE P load_run(device const T* row, Slot<P> s) {
  return load(row, s);
}
