#include "memory.h"

#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstring>

namespace sim {
namespace {

constexpr size_t HANDLE_SPACE = size_t(1) << 44, PAGE = 4096;
// Poisoning more would make the system back the very large tensors that tests barely touch.
constexpr size_t MOST_POISONED = size_t(1) << 28;

struct Block {
  unsigned char* bytes;
  size_t size;
};

std::atomic<size_t> allocated{0}, next_handle{0};
thread_local const std::string* open_block = nullptr;
struct sigaction earlier_handler;
char* handles = nullptr;

void on_fault(int, siginfo_t* info, void*) {
  if (size_t(static_cast<char*>(info->si_addr) - handles) >= HANDLE_SPACE) {
    sigaction(SIGSEGV, &earlier_handler, nullptr);
    return;
  }
  const auto say = [](std::string_view text) { (void)!write(2, text.data(), text.size()); };
  say(open_block ? std::string_view(*open_block) : "virtual mps");
  say(": the data pointer of an mps tensor was used as an address\n");
  _exit(1);
}

void release(void* context) {
  auto* block = static_cast<Block*>(context);
  allocated -= block->size;
  std::free(block->bytes);
  delete block;
}

unsigned char* memory_behind(const c10::DataPtr& pointer) {
  return static_cast<Block*>(pointer.get_context())->bytes;
}

class Allocator : public c10::Allocator {
 public:
  Allocator() {
    constexpr int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    handles = static_cast<char*>(mmap(nullptr, HANDLE_SPACE, PROT_NONE, flags, -1, 0));
    TORCH_CHECK(handles != MAP_FAILED, "virtual mps: cannot reserve addresses for buffer handles");
    struct sigaction handler = {};
    handler.sa_sigaction = on_fault;
    handler.sa_flags = SA_SIGINFO;
    sigaction(SIGSEGV, &handler, &earlier_handler);
  }

  c10::DataPtr allocate(size_t size) override {
    CommandBlock::refuse("an allocation");
    const c10::Device device(c10::kMPS, 0);
    if (size == 0) return {nullptr, device};
    // The spare page keeps an overrun from landing in the next buffer.
    const size_t padded = (size / PAGE + 2) * PAGE;
    auto* bytes = static_cast<unsigned char*>(std::aligned_alloc(256, padded));
    TORCH_CHECK_WITH(OutOfMemoryError, bytes, "virtual mps: out of memory");
    std::memset(bytes, POISON, std::min(size, MOST_POISONED));
    allocated += size;
    return {handles + next_handle.fetch_add(padded) % (HANDLE_SPACE / 2), new Block{bytes, size},
            release, device};
  }

  void copy_data(void*, const void*, size_t) const override {
    TORCH_CHECK(false, "virtual mps: copy-on-write tensors are not simulated");
  }
};

} // namespace

c10::Allocator* allocator() {
  static auto* instance = new Allocator;
  return instance;
}

size_t allocated_bytes() {
  return allocated;
}

std::span<unsigned char> bytes_of(const at::TensorBase& tensor) {
  if (tensor.numel() == 0) return {};
  size_t last = 0;
  for (int64_t d = 0; d < tensor.dim(); ++d) last += (tensor.size(d) - 1) * tensor.stride(d);
  const size_t size = tensor.element_size();
  return {memory_behind(tensor.storage().data_ptr()) + tensor.storage_offset() * size,
          (last + 1) * size};
}

CommandBlock::CommandBlock(const std::string& kernel) {
  refuse("a second command block");
  open_block = &kernel;
}

CommandBlock::~CommandBlock() {
  open_block = nullptr;
}

bool CommandBlock::is_open() {
  return open_block;
}

void CommandBlock::refuse(std::string_view work) {
  TORCH_CHECK(!open_block, *open_block, ": ", work,
              " inside a command block would deadlock on a Mac");
}

} // namespace sim
