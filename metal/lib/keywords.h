// Metal's keywords, for the targets that compile the kernels as C++.
#pragma once

#define kernel INLINE
#define device
#define thread
#define threadgroup
#define constant const

enum class mem_flags { mem_none, mem_device, mem_threadgroup };
INLINE mem_flags operator|(mem_flags a, mem_flags b) {
  return mem_flags(int(a) | int(b));
}

// A buffer on its way from a generated entry point to a kernel's typed parameter.
struct Buffer {
  void* address;
  template <typename T>
  INLINE operator T*() const {
    return static_cast<T*>(address);
  }
};
