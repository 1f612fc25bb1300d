#include "fxx/runtime/update_runner.h"

#include <ATen/record_function.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>

#include "fxx/runtime/region_runner.h"
#include "fxx/shape/tensors.h"

namespace fxx {

UpdateRunner::UpdateRunner(Region chain)
    : inputs(chain.inputs()),
      outputs(chain.outputs()),
      chain_(std::move(chain)),
      executor_(chain_.extract(inputs, Arguments(outputs.begin(), outputs.end()))),
      is_written_(inputs.size()) {
  Region numbers;
  std::ranges::copy_if(chain_.nodes, std::back_inserter(numbers.nodes),
                       [](const Node* node) { return plan::gives_number(*node); });
  const std::vector<Node*> wanted = numbers.outputs();
  if (!numbers.nodes.empty())
    numbers_ = std::make_unique<Executor>(
        numbers.extract(inputs, Arguments(wanted.begin(), wanted.end())));
  std::unordered_map<const Node*, size_t> slots;
  for (const std::vector<Node*>* nodes : {&inputs, &wanted}) {
    for (const Node* node : *nodes) slots.emplace(node, slots.size());
  }
  for (const Node* output : outputs)
    output_slots_.push_back(
        slots.at(plan::gives_number(*output) ? output : plan::written_input(chain_, *output)));
  for (plan::UpdateLoop& code : plan::make_update_loops(chain_)) {
    Loop loop{std::move(code), {}, slots.size()};
    for (const auto& [instruction, source, writes] : loop.code.operands) {
      loop.slots.push_back(slots.at(source));
      if (writes > 0) is_written_[loop.lead = loop.slots.back()] = true;
    }
    if (loop.lead < slots.size()) loops_.push_back(std::move(loop));
  }
}

const char* UpdateRunner::find_misfit(const Stack& values) const {
  if (loops_.empty()) return "it is too long";
  if (const char* obstacle = find_obstacle(values)) return obstacle;
  struct Span {
    const std::byte* begin;
    const std::byte* end;
    bool is_written;
  };
  c10::SmallVector<Span, 8> spans;
  for (size_t i = 0; i < values.size(); ++i) {
    if (!values[i].isTensor()) continue;
    const at::Tensor& tensor = values[i].toTensor();
    if ((tensor.requires_grad() && c10::GradMode::is_enabled()) ||
        (tensor.is_inference() && !c10::InferenceMode::is_enabled()))
      return "autograd must see each write";
    // A copy-on-write tensor gets memory of its own here.
    const auto* begin = static_cast<const std::byte*>(is_written_[i] ? tensor.mutable_data_ptr()
                                                                     : tensor.const_data_ptr());
    spans.push_back({begin, begin + spanned_bytes(tensor), is_written_[i]});
  }
  std::ranges::sort(spans, {}, &Span::begin);
  Span reach{};
  for (const Span& span : spans) {
    if (span.begin < reach.end && (span.is_written || reach.is_written))
      return "its tensors overlap";
    if (span.end > reach.end) reach = span;
  }
  for (const Loop& loop : loops_) {
    const at::Tensor& lead = values[loop.lead].toTensor();
    const plan::Layout layout = plan::Layout::of(lead).with(at::kFloat);
    const auto fits = [&](size_t slot) {
      if (slot >= values.size() || !values[slot].isTensor()) return true;
      const at::Tensor& tensor = values[slot].toTensor();
      return layout.fits(tensor) ||
             (tensor.dim() == 0 && tensor.is_floating_point() && !is_written_[slot]);
    };
    if (!lead.is_non_overlapping_and_dense() || !std::ranges::all_of(loop.slots, fits))
      return "its tensors are not all float32 in one layout";
  }
  return nullptr;
}

void UpdateRunner::run_loop(const Loop& loop, const Stack& values) {
  constexpr int64_t kBlock = 512;
  kernels::Elementwise task = loop.code.task;
  task.length = values[loop.lead].toTensor().numel();
  task.block_length = std::min(task.length, kBlock);
  c10::SmallVector<std::byte*, 12> buffers(loop.slots.size());
  for (size_t i = 0; i < buffers.size(); ++i) {
    const auto& [instruction, source, writes] = loop.code.operands[i];
    const c10::IValue& value = values[loop.slots[i]];
    if (value.isTensor() && (writes > 0 || value.toTensor().dim() > 0)) {
      const at::Tensor& tensor = value.toTensor();
      buffers[i] = static_cast<std::byte*>(const_cast<void*>(tensor.const_data_ptr()));
      for (size_t n = 0; n < writes && !tensor.is_inference(); ++n)
        tensor.unsafeGetTensorImpl()->bump_version();
    } else {
      task.code[instruction].op = kernels::Op::Constant;
      task.code[instruction].constant =
          (value.isTensor() ? value.toTensor().item() : value.toScalar()).toDouble();
    }
  }
  if (task.length > 0) kernels::best().elementwise(task, buffers.data());
}

void UpdateRunner::run(Stack& stack) const try {
  const char* obstacle = find_misfit(stack);
  if (obstacle == nullptr && numbers_) {
    try {
      std::ranges::move(numbers_->run(stack), std::back_inserter(stack));
    } catch (const NodeError&) {
      obstacle = "its arithmetic has failed";  // Eager makes the writes that come before.
    }
  }
  obstacle_.store(obstacle, std::memory_order_relaxed);
  if (obstacle != nullptr) {
    stack = executor_.run(stack);
    return;
  }
  RECORD_FUNCTION("fxx::update", c10::ArrayRef<const c10::IValue>());
  for (const Loop& loop : loops_) run_loop(loop, stack);
  Stack results;
  for (const size_t slot : output_slots_) results.push_back(stack[slot]);
  stack = std::move(results);
} catch (NodeError& error) {
  // The ids of the copy count its root, its inputs, and then the chain's nodes.
  error.node_id = chain_.nodes.at(error.node_id - 1 - inputs.size())->id();
  throw;
}

std::string UpdateRunner::describe() const {
  const char* obstacle = obstacle_;
  return c10::str(chain_.nodes.front()->name().str(), " to ", chain_.nodes.back()->name().str(),
                  ": ",
                  obstacle != nullptr ? c10::str("no loop, since ", obstacle)
                                      : c10::str("update in place, in ", loops_.size(),
                                                 loops_.size() == 1 ? " loop" : " loops"));
}

}  // namespace fxx
