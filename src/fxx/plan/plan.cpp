#include "fxx/plan/plan.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <c10/util/overloaded.h>

#include <cstring>
#include <sstream>

#include "fxx/interpreter/executor.h"
#include "fxx/interpreter/interpreter.h"
#include "fxx/interpreter/storage.h"
#include "fxx/ir/interrupts.h"
#include "fxx/ir/print.h"
#include "fxx/plan/nibble_cache.h"
#include "fxx/shape/tensors.h"

namespace fxx::plan {
namespace {

class Run {
 public:
  Run(const Plan& plan, Workspace& space) : plan_(plan), space_(space) {
    if (!space.arena || space.arena.nbytes() < plan.arena_bytes) {
      space.arena = {};
      space.arena = allocate_pages(plan.arena_bytes);
    }
    space.addresses.resize(plan.buffers.size());
    space.storages.resize(std::max(space.storages.size(), plan.buffers.size()));
    space.slots.resize(std::max(space.slots.size(), plan.slot_count));
    auto* arena = static_cast<std::byte*>(space.arena.mutable_data());
    for (size_t i = 0; i < plan.buffers.size(); ++i) {
      const Buffer& buffer = plan.buffers[i];
      space.addresses[i] = buffer.storage ? address_of(buffer.storage) : arena + buffer.offset;
    }
  }

  void take_input(const c10::IValue& value, uint32_t slot) { space_.slots[slot] = value; }
  void take_input(const c10::IValue& value, const View& view) {
    const at::Tensor& tensor = value.toTensor();
    // Memory that is shared until the first write may move now.
    if (plan_.buffers[view.buffer].is_updated && is_plannable(tensor)) tensor.mutable_data_ptr();
    hold(view.buffer,
         view.layout.fits(tensor) && is_plannable(tensor) ? tensor : copy(tensor, view));
  }

  void take_nibbles(const kernels::Gemm& task) {
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access): the plan lists no other product.
    const BufferId id = task.quantization->nibbles->buffer;
    space_.storages[id] = find_nibbles(plan_, task, space_);
    space_.addresses[id] = space_.storages[id] ? address_of(space_.storages[id]) : nullptr;
  }

  void run(const Step& step) {
    for (const BufferId id : step.allocates) {
      space_.storages[id] = space_.pages.allocate(plan_.buffers[id].bytes);
      space_.addresses[id] = address_of(space_.storages[id]);
    }
    const kernels::Buffers buffers = space_.addresses.data();
    std::visit(
        c10::overloaded(
            [&](const kernels::Elementwise& task) { best_.elementwise(task, buffers); },
            [&](const kernels::Gemm& task) { best_.gemm(task, buffers); },
            [&](const kernels::Attention& task) { best_.attention(task, buffers); },
            [&](const kernels::AttentionBackward& task) {
              best_.attention_backward(task, buffers);
            },
            [&](const kernels::Window& task) { best_.window(task, buffers); },
            [&](const kernels::WeightGradient& task) { best_.weight_gradient(task, buffers); },
            [&](const kernels::Moments& task) { best_.moments(task, buffers); },
            [&](const auto& call) { run(call); }),
        step.task);
    for (const BufferId id : step.releases) space_.storages[id] = {};
  }

  Stack results() {
    const c10::IValue all = std::move(space_.stack.back());
    space_.stack.clear();
    return elements_of(all).vec();
  }

 private:
  static std::byte* address_of(const c10::Storage& storage) {
    return static_cast<std::byte*>(const_cast<void*>(storage.data()));
  }

  static at::Tensor copy(const at::Tensor& tensor, const View& view) {
    TORCH_CHECK(tensor.sizes().equals(view.layout.sizes) && tensor.dtype() == view.layout.dtype,
                "it gave a ", dtype_name(tensor.scalar_type()), " tensor of shape ", tensor.sizes(),
                ", but the program was exported with ", dtype_name(view.layout.dtype), " and ",
                view.layout.sizes);
    return view.layout.allocate().copy_(tensor);
  }

  void hold(BufferId id, const at::Tensor& tensor) {
    space_.storages[id] = tensor.storage();
    space_.addresses[id] =
        address_of(tensor.storage()) + (tensor.storage_offset() * tensor.itemsize());
  }

  at::Tensor tensor_for(const View& view) const {
    const Buffer& buffer = plan_.buffers[view.buffer];
    const c10::Storage& storage = buffer.kind == Buffer::Kind::Arena ? space_.arena
                                  : buffer.storage                   ? buffer.storage
                                                                     : space_.storages[view.buffer];
    const auto width = static_cast<int64_t>(c10::elementSize(view.layout.dtype));
    const int64_t start = (space_.addresses[view.buffer] - address_of(storage)) / width;
    return view.layout.on(storage, start + view.offset);
  }

  void take_result(const at::Tensor& tensor, const View& view) {
    // An operator may give back a view of its input, which the arena will soon write over.
    const bool serves = view.layout.fits(tensor) && is_plannable(tensor) &&
                        !tensor.storage().is_alias_of(space_.arena);
    hold(view.buffer, serves ? tensor : copy(tensor, view));
  }

  void run(const Int8Call& call) {
    const at::Tensor residual = call.residual ? tensor_for(*call.residual) : at::Tensor();
    take_result(call.layer->run(tensor_for(call.input), residual), call.result);
  }

  void run(const FallbackCall& call) {
    Stack& stack = space_.stack;
    for (const auto& [slot, value] : call.inputs) {
      const View* view = std::get_if<View>(&value);
      space_.slots[slot] = view != nullptr ? tensor_for(*view) : std::get<c10::IValue>(value);
    }
    for (const Operand& operand : call.operands) stack.push_back(operand.load(space_.slots));
    for (const uint32_t slot : call.spent_slots) space_.slots[slot] = {};
    if (std::holds_alternative<Text>(call.target)) return;

    if (const auto* op = std::get_if<const Operator*>(&call.target)) {
      (*op)->handle().callBoxed(stack);
    } else {
      stack = {call_function(call.target, std::move(stack))};
    }
    if (call.boxed_result) {
      space_.slots[*call.boxed_result] =
          stack.size() == 1 ? stack[0] : c10::IValue(c10::ivalue::Tuple::create(stack));
    }
    const bool is_nested = stack.size() == 1 && (stack[0].isList() || stack[0].isTuple());
    for (const auto& [index, view] : call.results)
      take_result((is_nested ? elements_of(stack[0]) : stack).at(index).toTensor(), view);
    stack.clear();
  }

  const Plan& plan_;
  Workspace& space_;
  const kernels::Kernels& best_ = kernels::best();
};

using kernels::Op;

std::string describe(const kernels::Elementwise& task) {
  std::string names;
  for (const auto& instruction : task.code) {
    if (instruction.op < Op::Constant || instruction.op > Op::Spread)
      names.append(" ").append(info(instruction.op).name);
  }
  return c10::str(names.empty() ? "copy " : "fused ", c10::multiply_integers(task.rows), " x ",
                  task.length, names.empty() ? "" : ":", names);
}

std::string describe(const kernels::Epilogue& epilogue) {
  std::string text;
  if (epilogue.bias) text += ", bias";
  if (epilogue.scale) text += ", batch norm";
  if (epilogue.residual) text += ", residual";
  if (epilogue.activation) text.append(", ").append(info(*epilogue.activation).name);
  return text;
}

std::string describe(const kernels::Gemm& task) {
  std::string text = c10::str("product ", c10::multiply_integers(task.rows), " x ",
                              task.filter.depth(), " x ", task.filter.columns);
  if (!task.batches.empty()) text += c10::str(", ", c10::multiply_integers(task.batches), " times");
  constexpr std::array kMethods = {"", ", Winograd", ", in bfloat16", ", by BLAS"};
  text += kMethods.at(static_cast<size_t>(task.method));
  if (task.filter.dtype != at::kFloat)
    text += c10::str(", ", dtype_name(task.filter.dtype).substr(std::strlen("torch.")), " weights");
  if (task.quantization) text += c10::str(" in groups of ", task.quantization->group);
  if (!task.filter.strides) text += ", packed";
  return text + describe(task.epilogue);
}

std::string describe(const kernels::Attention& task) {
  constexpr std::array kMasks = {"", ", causal", ", masked", ", masked"};
  return c10::str("attention ", task.queries, " x ", task.keys, ", ", task.batches * task.heads,
                  " times", kMasks.at(static_cast<size_t>(task.masking)),
                  task.in_bfloat16 ? ", in bfloat16" : "");
}

std::string describe(const kernels::AttentionBackward& task) {
  return "gradients of " + describe(task.forward);
}

std::string describe(const kernels::Window& task) {
  constexpr std::array kNames = {"weighted", "max", "mean", "mean", "gradient of the weight"};
  return c10::str("window ", task.height.taps, " x ", task.width.taps, ", ",
                  kNames.at(static_cast<size_t>(task.kind)), describe(task.epilogue));
}

std::string describe(const kernels::WeightGradient& task) {
  return c10::str("gradient of a weight ", task.gradient.channels, " x ", task.input.channels,
                  " x 3 x 3, Winograd");
}

std::string describe(const kernels::Moments& task) {
  return c10::str("moments ", task.pixels, " x ", task.channels, ", in ", task.groups, " groups");
}

std::string describe(const Int8Call& call) {
  return call.residual ? "int8 layer, packed, residual" : "int8 layer, packed";
}

std::string describe(const FallbackCall& call) {
  return c10::str("call ", qualified_name(call.target), ", ", call.reason);
}

/// The kernels push the plan out of the caches, and a small step would spend its time waiting.
template <class T>
void prefetch(std::span<const T> objects) {
  constexpr size_t kCacheLine = 64;
  const std::span bytes = std::as_bytes(objects);
  for (size_t offset = 0; offset < bytes.size(); offset += kCacheLine)
    __builtin_prefetch(&bytes[offset]);
  asm volatile("");  // Or GCC would drop the call.
}

/// What the first of the `steps` points to, and the one after it.
void prefetch_next(std::span<const Step> steps) {
  if (steps.size() < 2) return;
  prefetch(steps.subspan(1, 1));
  if (const auto* task = std::get_if<kernels::Elementwise>(&steps[0].task)) {
    prefetch(std::span(task->code));
    prefetch(std::span(task->accesses));
  } else if (const auto* call = std::get_if<FallbackCall>(&steps[0].task)) {
    prefetch(std::span(call->operands));
    prefetch(std::span(call->inputs));
    prefetch(std::span(call->results));
    prefetch(std::span(call->spent_slots));
  }
  prefetch(std::span(steps[0].allocates));
  prefetch(std::span(steps[0].releases));
}

/// A call of ATen shows in a profile by itself.
void run_profiled(Run& run, const Step& step) {
  constexpr std::array kNames = {
      "fxx::fused",  "fxx::product",         "fxx::attention", "fxx::attention_backward",
      "fxx::window", "fxx::weight_gradient", "fxx::moments",   "fxx::int8_layer"};
  if (std::holds_alternative<FallbackCall>(step.task)) return run.run(step);
  RECORD_FUNCTION(kNames.at(step.task.index()), c10::ArrayRef<const c10::IValue>());
  run.run(step);
}

}  // namespace

Stack Plan::run(const Stack& values, Workspace& workspace,
                c10::function_ref<void()> release_inputs) const {
  Run run(*this, workspace);
  for (const auto& input : inputs)
    std::visit([&](const auto& place) { run.take_input(values[input.first], place); },
               input.second);
  for (const size_t i : quantized) run.take_nibbles(std::get<kernels::Gemm>(steps[i].task));
  if (release_inputs) release_inputs();
  const bool is_profiled = at::hasCallbacks();
  for (const Step& step : steps) {
    poll_interrupts();
    prefetch_next({std::next(&step), std::to_address(steps.end())});
    try {
      if (is_profiled) {
        run_profiled(run, step);
      } else {
        run.run(step);
      }
    } catch (const NodeError&) {
      throw;  // It came from a branch or a loop.
    } catch (...) {
      std::throw_with_nested(NodeError(*step.node));
    }
  }
  return run.results();
}

bool Plan::has_kernels() const {
  return std::ranges::any_of(
      steps, [](const Step& step) { return !std::holds_alternative<FallbackCall>(step.task); });
}

std::string Plan::str() const {
  std::ostringstream text;
  text << steps.size() - 1 << " steps on " << kernels::best().name << " kernels, in an arena of "
       << arena_bytes << " bytes";
  for (const Step& step : std::span(steps).first(steps.size() - 1)) {
    text << '\n'
         << step.node->name().str() << ": "
         << std::visit([](const auto& task) { return describe(task); }, step.task);
  }
  return text.str();
}

}  // namespace fxx::plan
