// See ../ahead.h. The pack stays as it was in memory, since converting it would wait for it.
#pragma once
#include "slot.h"

template <typename T>
struct Ahead {
  Words<4> words;
};

template <typename T>
INLINE Ahead<T> load_ahead(const T* row, Slot<PackOf<T>> s) {
#if ALIGNED
  return {read_words<4>(row + s.column, s.column < s.end)};
#else
  Ahead<T> pack;
  write_pack<PackOf<T>::reals>(reinterpret_cast<T*>(&pack.words), load(row, s).v);
  return pack;
#endif
}

template <typename T>
INLINE PackOf<T> arrived(Ahead<T> pack) {
  PackOf<T> floats;
  read_pack<PackOf<T>::reals>(floats.v, reinterpret_cast<const T*>(&pack.words), true);
  return floats;
}
