#include "fxx/runtime/stretch_runner.h"

#include <ATen/Context.h>

#include <unordered_set>

#include "fxx/ir/interrupts.h"
#include "fxx/ops/traits.h"
#include "fxx/record/modes.h"
#include "fxx/record/settings.h"
#include "fxx/runtime/stretches.h"
#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

Program program_of(const Excerpt& excerpt, const Program& whole) {
  Program program = Program::of(excerpt.graph);
  for (const auto list : {&Program::sized_by_data, &Program::gpu_calls}) {
    const std::unordered_set<const Node*> listed((whole.*list).begin(), (whole.*list).end());
    for (const Node& node : excerpt.graph->nodes()) {
      if (node.is_call() && listed.contains(excerpt.original(node.id())))
        (program.*list).push_back(&node);
    }
  }
  return program;
}

/// Follows each write back through all that may be a view.
std::vector<bool> written_inputs(const Program& program) {
  std::vector<bool> is_written(program.graph->id_limit());
  const auto mark = [&](const Argument& argument) {
    argument.for_each_node([&](const Node* node) { is_written[node->id()] = true; });
  };
  for (const Node& node : program.graph->nodes_backwards()) {
    for (const size_t position : written_arguments(node)) {
      if (const Argument* argument = given_argument(node, position)) mark(*argument);
    }
    const Operator* op = operator_of(node);
    if (!is_written[node.id()] || (op != nullptr && !may_alias(*op))) continue;
    for (const Use& use : node.inputs()) is_written[use.value->id()] = true;
  }
  std::vector<bool> inputs;
  for (const Program::Input& input : program.inputs)
    inputs.push_back(is_written[input.placeholder->id()]);
  return inputs;
}

/// All by which operators choose their kernels.
void add_settings(PlanCache::Key& key) {
  at::Context& context = at::globalContext();
  for (const Setting& setting : Setting::all()) key.push_back(setting.read());
  for (const at::SDPBackend backend : context.sDPPriorityOrder())
    key.push_back(static_cast<int64_t>(backend));
  key.insert(key.end(), {Mode{c10::kCUDA}.read(), Mode{c10::kCPU}.read(), Mode::grad().read(),
                         c10::InferenceMode::is_enabled(), context.allowFP16AccumulationCuBLAS(),
                         context.allowFP16BF16ReductionMathSDP(),
                         static_cast<int64_t>(context.allowFP16ReductionCuBLAS()),
                         static_cast<int64_t>(context.allowBF16ReductionCuBLAS()),
                         static_cast<int64_t>(context.float32Precision(at::Float32Backend::CUDA,
                                                                       at::Float32Op::RNN))});
}

bool is_out_of_memory(const NodeError& error) {
  try {
    std::rethrow_if_nested(error);
  } catch (const c10::OutOfMemoryError&) {
    return true;
  } catch (...) {
    raise_if_interrupt(std::current_exception());
  }
  return false;
}

}  // namespace

struct StretchRunner::Pieces {
  Pieces(const Program& program, const std::vector<const Operator*>& refused)
      : stretches(program, refused), executor(program.graph, stretches.schedule()) {}

  Stretches stretches;
  Executor executor;
};

StretchRunner::StretchRunner(const Program& whole, Region region, const char* obstacle,
                             std::vector<const Operator*> refused)
    : excerpt(std::move(region)),
      lasting_obstacle_(obstacle),
      refused_(std::move(refused)),
      program_(program_of(excerpt, whole)),
      is_written_(written_inputs(program_)),
      regions_(program_),
      executor_(excerpt.graph, regions_.schedule()),
      histories_(excerpt.inputs.size()) {}

StretchRunner::~StretchRunner() { delete pieces_.load(); }

void StretchRunner::run(Stack& stack) const {
  excerpt.run(stack, [&](const Stack& values) { return compute(values); });
}

const char* StretchRunner::find_obstacle(const Stack& values) const {
  if (lasting_obstacle_ != nullptr) return lasting_obstacle_;
  if (const char* obstacle = find_obstacle_to_kernels(values)) return obstacle;
  const c10::Device device = device_of(values);
  if (!cuda::is_gpu(device) || device != cuda::current_device() ||
      any_tensor_in(values, [&](auto& t) { return !t.is_cpu() && t.device() != device; }))
    return "its inputs are not on the current GPU";
  return cuda::Graph::is_available() ? nullptr : "this thread has to keep Python's lock";
}

bool StretchRunner::is_pinned(size_t position, const at::Tensor& input) const {
  constexpr size_t kLargestStaged = size_t{16} << 20;
  return is_written_[position] || input.requires_grad() || spanned_bytes(input) > kLargestStaged;
}

PlanCache::Key StretchRunner::key_of(const Stack& values) const {
  PlanCache::Key key = PlanCache::layout_key(0, values);
  add_settings(key);
  key.push_back(cuda::current_stream(cuda::current_device()).id());
  for (size_t i = 0; i < values.size(); ++i) {
    if (!values[i].isTensor()) continue;
    const at::Tensor& tensor = values[i].toTensor();
    key.push_back(tensor.is_inference() ? 1 : 0);
    int64_t& contents = key.emplace_back(0);
    // A write must first end any sharing that is copy-on-write.
    if (is_written_[i]) tensor.mutable_data_ptr();
    if (tensor.is_cuda() && is_pinned(i, tensor)) {
      contents = reinterpret_cast<int64_t>(tensor.const_data_ptr());
    } else if (tensor.is_cpu() && tensor.dim() == 0) {  // Kernels take it as a number.
      const auto* bytes = static_cast<const std::byte*>(tensor.const_data_ptr());
      for (const std::byte part : std::span(bytes, tensor.itemsize()))
        key.push_back(static_cast<int64_t>(part));
    }
  }
  return key;
}

std::optional<Stack> StretchRunner::replay(const Stack& values) const {
  if (pieces_ != nullptr || find_obstacle(values) != nullptr) return std::nullopt;
  const auto entry = replays_.find(key_of(values));
  const Replay* graph = entry ? entry->replay.get() : nullptr;
  if (graph == nullptr || !graph->finds(values) || graph->misses_a_write(values))
    return std::nullopt;
  ++call_count_;
  ++replay_count_;
  obstacle_ = nullptr;
  return graph->run(values);
}

Stack StretchRunner::compute(const Stack& values) const {
  if (const Pieces* pieces = pieces_) return pieces->executor.run(values);
  if (std::optional<Stack> results = replay(values)) return std::move(*results);
  if (const char* obstacle = find_obstacle(values)) {
    obstacle_ = obstacle;
    return executor_.run(values);
  }
  ++call_count_;
  const PlanCache::Key key = key_of(values);
  const auto entry = replays_.find(key);
  const bool has_moved = entry && entry->replay && !entry->replay->finds(values);
  obstacle_ = !entry          ? "its sizes, numbers or weights are new"
              : entry->replay ? "an input has moved, or shares memory with one that is written"
                              : nullptr;
  Stack results = executor_.run(values);
  const std::vector<Replay::Use> uses = note_addresses(values);
  // An operator may resize the tensor that it writes to.
  if ((entry ? has_moved : replays_.is_due(key)) && key == key_of(values))
    capture(values, uses, key);
  return results;
}

std::vector<Replay::Use> StretchRunner::note_addresses(const Stack& values) const {
  constexpr int64_t kCallsOfRest = 16;
  const std::scoped_lock lock(mutex_);
  std::vector<Replay::Use> uses(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    const std::byte* address = gpu_address(values[i]);
    if (address == nullptr) continue;
    History& history = histories_[i];
    const std::byte* before = std::exchange(history.address, address);
    if (before != nullptr && before != address)
      history.is_restless |=
          call_count_ - std::exchange(history.last_move, call_count_) < kCallsOfRest;
    uses[i] = {is_written_[i], history.is_restless && !is_pinned(i, values[i].toTensor())};
  }
  return uses;
}

/// The call has its results, and must not fail for want of a graph.
void StretchRunner::capture(const Stack& values, const std::vector<Replay::Use>& uses,
                            const PlanCache::Key& key) const {
  const auto entry = std::make_shared<PlanCache::Entry>();
  try {
    entry->replay = std::make_shared<Replay>(executor_, values, uses);
  } catch (const NodeError& error) {
    const bool lacks_memory = is_out_of_memory(error);
    if (!lacks_memory && error.op != nullptr && std::ranges::count(refused_, error.op) == 0)
      return cut_at(*error.op);
    entry->obstacle = c10::str(lacks_memory ? "no memory is left " : "an error ", error.what());
  } catch (const std::exception& error) {
    raise_if_interrupt(std::current_exception());
    entry->obstacle = message_of(error);
  }
  replays_.add(key, entry);
  obstacle_ = nullptr;
}

void StretchRunner::cut_at(const Operator& op) const {
  std::vector<const Operator*> refused = refused_;
  refused.push_back(&op);
  const std::scoped_lock lock(mutex_);
  if (pieces_ == nullptr) pieces_ = new Pieces(program_, refused);
}

std::string StretchRunner::describe() const {
  if (const Pieces* pieces = pieces_) return pieces->stretches.describe();
  const char* obstacle = obstacle_;
  const auto entry = obstacle == nullptr ? replays_.latest(0) : nullptr;
  return c10::str(excerpt.name(), ": ",
                  entry && entry->replay
                      ? c10::str("a CUDA graph. Replays: ", replay_count_.load())
                      : c10::str("no CUDA graph, since ", obstacle ? obstacle
                                                          : entry  ? entry->obstacle
                                                                   : "it had to make room"),
                  '\n', regions_.describe());
}

}  // namespace fxx
