// Torch's MetalKernelFunction and our Objective-C bridge, implemented over the simulator.
#include "shader.h"

#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>

#include "backends/mps/bridge.h"
#include "engine.h"
#include "memory.h"

namespace sim {

Settings settings;

namespace {

struct Pipeline {
  std::string name;
  const Kernel* kernel;
};

struct Encoder {
  const Pipeline* pipeline = nullptr;
  Bindings bindings;
  std::vector<unsigned char> copies[SLOTS];
};
thread_local Encoder shared_encoder;

struct Shared {
  std::vector<unsigned char> seen, held;
};
std::vector<Shared*> shared_buffers;
bool holding = false;
std::atomic<bool> watched = false;
std::string held_failure;

const Pipeline& pipeline_of(void* state) {
  return *static_cast<Pipeline*>(state);
}

Encoder& encoder_for(void* state, unsigned slot = 0) {
  const std::string& name = pipeline_of(state).name;
  TORCH_CHECK(shared_encoder.pipeline == state, name,
              ": encoding has not started in this command block");
  TORCH_CHECK(slot < SLOTS, name, ": there is no buffer index ", slot);
  return shared_encoder;
}

std::string library_for(const std::string& source, const std::string& name) {
  const auto is_plain = [](unsigned char c) { return std::isalnum(c) || c == '_'; };
  TORCH_CHECK(std::ranges::all_of(name, is_plain), name, " is not a kernel's name");
  // The source goes as a temporary file, which the compiler inherits.
  FILE* file = std::tmpfile();
  std::fwrite(source.data(), 1, source.size(), file);
  std::fflush(file);
  FILE* pipe = popen(
      c10::str(settings.compiler, " /dev/fd/", fileno(file), " ", name, " 2>&1").c_str(), "r");
  std::string output;
  for (int c; (c = std::fgetc(pipe)) != EOF;) output += char(c);
  std::fclose(file);
  TORCH_CHECK(pclose(pipe) == 0, name, " does not compile: ", output);
  return output;
}

} // namespace

void hold_back(bool held) {
  holding = held;
  if (held) return;
  for (Shared* shared : shared_buffers) {
    if (std::ranges::any_of(shared->held, std::identity()))
      std::ranges::copy(shared->held, shared->seen.begin());
    std::ranges::fill(shared->held, 0);
  }
  if (!held_failure.empty())
    metaltile::mps::command_buffer_failed(std::exchange(held_failure, "").c_str());
}

void fail_command_buffer(const std::string& reason) {
  if (watched.exchange(false)) held_failure = reason;
  hold_back(holding);
}

} // namespace sim

namespace metaltile::mps {

std::shared_ptr<MetalKernelFunction> compile(const std::string& source, const std::string& name) {
  void* library = dlopen(sim::library_for(source, name).c_str(), RTLD_NOW);
  TORCH_CHECK(library, name, " does not load: ", dlerror());
  const auto* kernel = static_cast<const sim::Kernel*>(dlsym(library, ("sim_" + name).c_str()));
  return std::make_shared<MetalKernelFunction>(new sim::Pipeline{name, kernel}, nullptr);
}

SharedBuffer new_shared_buffer(size_t size) {
  auto* shared = new sim::Shared{std::vector(size, sim::POISON), std::vector<unsigned char>(size)};
  sim::shared_buffers.push_back(shared);
  return {shared, shared->seen.data()};
}

void bind(unsigned slot, SharedBuffer given) {
  TORCH_CHECK(sim::CommandBlock::is_open() && sim::shared_encoder.pipeline,
              "a shared buffer was bound before encoding started");
  auto& shared = *static_cast<sim::Shared*>(given.buffer);
  sim::shared_encoder.bindings.at(slot) = {sim::holding ? shared.held : shared.seen, true};
}

void watch_command_buffer() {
  TORCH_CHECK(sim::CommandBlock::is_open(),
              "outside a command block, another thread may commit the command buffer");
  sim::watched = true;
}

void commit() {
  TORCH_CHECK(sim::CommandBlock::is_open(),
              "a commit outside a command block races with other threads");
  sim::shared_encoder.pipeline = nullptr;
  sim::watched = false;
  ++sim::settings.commits;
}

} // namespace metaltile::mps

namespace at::native::mps {

MetalKernelFunction::MetalKernelFunction(void* state, void* function)
    : cps(state), func(function) {}

MetalKernelFunction::~MetalKernelFunction() {
  delete static_cast<sim::Pipeline*>(cps);
}

uint64_t MetalKernelFunction::getMaxThreadsPerThreadgroup() const {
  return std::min<uint64_t>(sim::pipeline_of(cps).kernel->max_threads, sim::settings.thread_limit);
}

uint64_t MetalKernelFunction::getThreadExecutionWidth() const {
  return sim::LANES;
}

void MetalKernelFunction::runCommandBlock(std::function<void()> work) {
  const sim::CommandBlock block(sim::pipeline_of(cps).name);
  // On a Mac the slots would keep another op's buffers; here they are known to be unbound.
  sim::shared_encoder = {};
  work();
}

void MetalKernelFunction::startEncoding() {
  TORCH_CHECK(sim::CommandBlock::is_open(), sim::pipeline_of(cps).name,
              ": encoding outside a command block");
  sim::shared_encoder.pipeline = &sim::pipeline_of(cps);
}

void MetalKernelFunction::setArg(unsigned slot, const at::TensorBase& tensor) {
  TORCH_CHECK(tensor.is_mps(), sim::pipeline_of(cps).name, ": buffer ", slot, " is not on mps");
  sim::encoder_for(cps, slot).bindings[slot] = {sim::bytes_of(tensor), true};
}

void MetalKernelFunction::setArg(unsigned slot, const void* data, uint64_t size) {
  TORCH_CHECK(size >= 1 && size <= 4096, sim::pipeline_of(cps).name, ": bytes of the wrong size, ",
              size);
  sim::Encoder& state = sim::encoder_for(cps, slot);
  const auto* bytes = static_cast<const unsigned char*>(data);
  state.copies[slot].assign(bytes, bytes + size);
  state.bindings[slot] = {state.copies[slot], false};
}

void MetalKernelFunction::dispatch(uint64_t threads, std::optional<uint64_t> group_size) {
  const auto& [name, kernel] = sim::pipeline_of(cps);
  const uint64_t most = getMaxThreadsPerThreadgroup(),
                 size = group_size.value_or(std::min(threads, most));
  TORCH_CHECK(threads > 0 && size > 0, name, ": an empty dispatch");
  TORCH_CHECK(size <= most && threads <= UINT32_MAX, name, ": an oversized dispatch");
  const std::string fault = sim::dispatch(*kernel, sim::encoder_for(cps).bindings, threads, size);
  TORCH_CHECK(fault.empty(), name, ": ", fault);
}

} // namespace at::native::mps
