// A pack that is asked for well before it is used.
#pragma once
#include "slot.h"

template <typename T>
using Ahead = PackOf<T>;

template <typename T>
INLINE Ahead<T> load_ahead(device const T* row, Slot<PackOf<T>> s) {
  return load(row, s);
}

template <typename T>
INLINE PackOf<T> arrived(Ahead<T> pack) {
  return pack;
}
