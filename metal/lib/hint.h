// A hint that some memory will soon be read. A GPU has other threads to run while one waits.
#pragma once

template <typename T>
INLINE void will_read(device const T*) {}
