// A recorded call, which is replayed without Python.
//
// The first replay calls every op through the dispatcher, and makes a plan. An op that did nothing
// but allocate and launch our kernels is from then on just those launches, on memory that the tape
// keeps. The plan is made again when an input or a weight moves.
#pragma once
#include <deque>

#include "backends/backend.h"
#include "replay/slots.h"

namespace metaltile {

class Tape {
 public:
  // The first `inputs` slots are the inputs. `once` computes the constants.
  Tape(std::vector<Slot> slots, size_t inputs, const std::vector<Entry>& once,
       std::vector<Entry> entries, std::vector<Entry::Result> outputs);

  // The outputs are valid until the next replay.
  std::vector<at::Tensor> replay();

  // Replaces the inputs. One may change its shape if only our ops take it, and take it whole, and
  // if their results keep their shapes. False, with nothing changed, if these inputs do not fit.
  bool bind(const std::vector<at::Tensor>& inputs);
  // Lets go of the inputs and of all other memory from outside, such as weights.
  void sleep();
  // Takes that memory back, and is false if some has been freed. `bind` must follow.
  bool wake();

  // Frees the plan's memory and its graph.
  void forget_plan();

  // Whether there is a plan that `make_graph` has not tried, and could make a graph of.
  bool wants_graph();
  // Captures the plan on the current stream, whose allocations must come from a private pool.
  // If an op does not allow that, replays go on without a graph.
  void make_graph();
  c10::Device device() const { return device_; }
  // The names of the ops that are not ours.
  std::vector<std::string> other_ops() const;

 private:
  // Consecutive launches on one device, or else one entry that goes through the dispatcher.
  struct Stage {
    std::vector<Dispatch> launches;
    const Entry* entry = nullptr;
    std::vector<size_t> releases;
  };
  // What a planned `Dispatch` points to.
  struct Operands {
    std::vector<at::TensorBase> buffers;
    std::vector<char> params;
  };
  class Planner;

  void run();
  void call(const Entry& entry);
  void call_all();
  void run_plan();
  void note_launches(const Stage& stage) const;
  void notice_moves();
  bool is_resizable(size_t input) const;

  std::vector<Slot> slots_;
  const size_t inputs_;
  const std::vector<Entry> entries_;
  const std::vector<Entry::Result> outputs_;
  // For each entry, the slots that no later one needs.
  std::vector<std::vector<size_t>> last_uses_;
  // For each slot, how many of its views the entries have. The rest are the plan's.
  std::vector<size_t> recorded_views_;
  std::vector<const void*> addresses_;
  std::vector<std::pair<size_t, c10::weak_intrusive_ptr<c10::StorageImpl>>> asleep_;
  c10::Device device_ = c10::kCPU;
  bool may_be_graph_ = true;

  bool planned_ = false;
  std::vector<Stage> stages_;
  std::deque<Operands> operands_;
  std::unique_ptr<Graph> graph_;
};

} // namespace metaltile
