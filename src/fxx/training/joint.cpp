#include "fxx/training/joint.h"

#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/engine.h>

#include <ranges>

#include "fxx/interpreter/interpreter.h"
#include "fxx/ir/words.h"
#include "fxx/passes/effects.h"
#include "fxx/plan/layout.h"
#include "fxx/record/bindings.h"
#include "fxx/record/graph_builder.h"
#include "fxx/record/heap_trimming.h"
#include "fxx/record/operator_facts.h"
#include "fxx/shape/fake_tensor.h"
#include "fxx/shape/infer.h"
#include "fxx/shape/tensors.h"
#include "fxx/training/fused_formulas.h"
#include "fxx/training/groups.h"

namespace fxx::training {
namespace {

namespace autograd = torch::autograd;
using autograd::impl::gradient_edge;
using plan::Layout;

bool is_composite(const c10::OperatorHandle& handle) {
  using enum c10::DispatchKey;
  return handle.hasKernelForDispatchKey(CompositeImplicitAutograd) &&
         !handle.hasKernelForDispatchKey(CPU) &&
         !handle.hasKernelForDispatchKey(CompositeExplicitAutograd) &&
         !handle.hasKernelForDispatchKey(CompositeExplicitAutogradNonFunctional);
}

/// Images keep their channels last from the first convolution on, except where that costs accuracy.
void choose_layout(const Operator& op, c10::IValue& first) {
  if (!first.isTensor() || first.toTensor().dim() != 4) return;
  if (op.path() == "aten.convolution.default" || op.path() == "aten.convolution_backward.default")
    first = first.toTensor().contiguous(c10::MemoryFormat::ChannelsLast);
  if (op.path() == "aten.group_norm.default") first = first.toTensor().contiguous();
}

/// Among the arguments of `native_batch_norm`.
constexpr size_t kFirstStatistic = 3;

class JointRecorder final : public GraphBuilder {
 public:
  explicit JointRecorder(JointGraph& joint) : GraphBuilder(*joint.graph), joint_(joint) {
    listen();
  }

  Node* add_input(const at::Tensor& tensor, std::string_view name) {
    Node* input = graph_.placeholder(name, joint_.inputs.empty() ? nullptr : joint_.inputs.back());
    bind(input, tensor);
    memory_of(tensor).is_input = true;
    return input;
  }

  void set_origin(const Origin& origin) { origin_ = origin; }

  /// A node with the values of `tensor`, which a plan will give the `layout`.
  Node* laid_out(const at::Tensor& tensor, const Layout& layout) {
    static const Operator& clone = Operator::named("aten::clone");
    Node* node = node_of(tensor);
    TensorSpec spec = *node->value.tensor();
    if (c10::asIntArrayRefUnchecked(spec.strides).equals(layout.strides)) return node;
    spec.strides = Sizes(c10::fromIntArrayRefUnchecked(layout.strides));
    spec.storage_offset = 0;
    node = append(&clone, {node});
    node->value = Value(spec);
    return node;
  }

 private:
  struct Binding {
    Pin<c10::TensorImpl, c10::UndefinedTensorImpl> pin;
    Node* node;
    size_t writes;  ///< To its memory, before it.
  };
  struct Memory {
    Pin<c10::StorageImpl> pin;
    bool is_input = false;
    bool is_unset = false;
    size_t writes = 0;
    /// Since the last write. Autograd gives a saved result back as another object.
    std::vector<std::tuple<Layout, int64_t, Node*>> results;
  };

  Memory& memory_of(const at::Tensor& tensor) {
    return memory_.try_emplace(storage_of(tensor), tensor.storage().getWeakStorageImpl())
        .first->second;
  }

  void bind(Node* node, const c10::IValue& value) {
    if (value.isList() || value.isTuple()) {
      std::vector<Value> items;
      unpack(node, value, [&](Node* item, const c10::IValue& part) {
        bind(item, part);
        items.push_back(item->value);
      });
      node->value = Value(std::move(items));
    } else if (value.isTensor() && value.toTensor().defined()) {
      const at::Tensor& tensor = value.toTensor();
      TORCH_CHECK(is_plain(tensor) && tensor.is_cpu() && !tensor.is_conj() && !tensor.is_neg() &&
                      !tensor._is_zerotensor(),
                  "'", node->name().str(), "' is no plain tensor on the CPU");
      node->value = Value(TensorSpec::of(tensor));
      hold(node, tensor);
      trim_heap_after(tensor);
    }
  }

  void hold(Node* node, const at::Tensor& tensor) {
    Memory& memory = memory_of(tensor);
    bindings_.insert_or_assign(
        tensor.unsafeGetTensorImpl(),
        Binding{decltype(Binding::pin)(tensor.getIntrusivePtr()), node, memory.writes});
    if (node->is_call())
      memory.results.emplace_back(Layout::of(tensor), tensor.storage_offset(), node);
  }

  Node* node_of(const at::Tensor& tensor) {
    TORCH_CHECK(is_plain(tensor), "a gradient is no plain tensor");
    const Memory& memory = memory_of(tensor);
    if (const auto found = bindings_.find(tensor.unsafeGetTensorImpl()); found != bindings_.end()) {
      TORCH_CHECK(found->second.writes == memory.writes, "an operator writes through a view");
      return found->second.node;
    }
    for (const auto& [layout, offset, node] : std::views::reverse(memory.results)) {
      if (offset == tensor.storage_offset() && layout.fits(tensor)) return node;
    }
    TORCH_CHECK(false, "an operator makes a tensor where the dispatcher does not see it");
  }

  std::optional<Argument> leaf_argument(const c10::IValue& value) override {
    TORCH_CHECK(!value.isObject() && !value.isStorage(), "an operator takes an object");
    if (!value.isTensor()) return std::nullopt;
    const at::Tensor& tensor = value.toTensor();
    if (!tensor.defined()) return Argument();
    if (is_wrapped_number(tensor)) {
      const c10::impl::ExcludeDispatchKeyGuard unrecorded(kRecordKey);
      return c10::IValue(tensor.item());
    }
    Node* node = node_of(tensor);
    if (joint_.seed != nullptr && joint_.is_forward(*node)) joint_.is_saved[node->id()] = true;
    return node;
  }

  void on_call(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, Stack& stack) override {
    const OperatorFacts facts(Operator::of(handle));
    const size_t count = handle.schema().arguments().size();
    const auto redispatch = [&] { handle.redispatchBoxed(keys.remove(kRecordKey), &stack); };
    const auto run = [&] {
      const c10::impl::ExcludeDispatchKeyGuard unrecorded(kRecordKey);
      redispatch();
    };
    constexpr Words kPassive("_fused_sdp_choice _assert_tensor_metadata");
    if (facts.is_query || kPassive.contains(bare_name(*facts.op))) return run();
    if (count > 0) choose_layout(*facts.op, *(stack.end() - static_cast<ptrdiff_t>(count)));
    const bool casts = keys.has(c10::DispatchKey::AutocastCPU) &&
                       handle.hasKernelForDispatchKey(c10::DispatchKey::AutocastCPU);
    if (casts || (!is_in_formula_ && is_composite(handle))) return redispatch();

    const Stack arguments = torch::jit::last(stack, count).vec();
    TORCH_CHECK(!facts.reads_data && !handle.schema().returns().empty() &&
                    !facts.is_sized_by_data(arguments) && !draws(*facts.op, arguments),
                facts.op->path(), " depends on the data or draws from a generator");
    if (facts.changes_shape) return run_reshaping(*facts.op, arguments[0].toTensor(), run);
    TORCH_CHECK(!has_trait(*facts.op, Trait::SeesMemory), facts.op->path(), " reads the layout");
    CallArguments call = spell(*facts.op, arguments);
    if (const FusedFormula formula = is_in_formula_ ? nullptr : find_formula(*facts.op);
        formula != nullptr && apply(formula, arguments, stack, run))
      return;
    if (joint_.seed != nullptr && facts.op->path() == "aten.mm.default") {
      skip_product(stack);
    } else {
      run();
    }
    record(facts, arguments, std::move(call),
           torch::jit::last(stack, handle.schema().returns().size()));
  }

  /// No number matters here, and these calls would take most of the time.
  static void skip_product(Stack& stack) {
    const c10::impl::ExcludeDispatchKeyGuard unrecorded(kRecordKey);
    const at::Tensor right = torch::jit::pop(stack).toTensor();
    stack.back() = right.new_zeros({stack.back().toTensor().size(0), right.size(1)});
  }

  static std::string_view bare_name(const Operator& op) {
    const std::string_view name = op.schema().name();
    return name.substr(name.rfind(':') + 1);
  }

  /// Of a tensor that has just been made, and that no one has seen.
  void run_reshaping(const Operator& op, const at::Tensor& tensor, c10::function_ref<void()> run) {
    static const Operator& reshape = Operator::named("aten::reshape");
    constexpr Words kKeepOrder("squeeze_ unsqueeze_ detach_");
    TORCH_CHECK(kKeepOrder.contains(bare_name(op)) && !memory_of(tensor).is_input, op.path(),
                " changes a tensor's shape");
    Node* before = node_of(tensor);
    run();
    bind(append(&reshape, {before, argument(tensor.sizes())}), tensor);
  }

  /// Says whether the formula suits the call, which it has then made.
  bool apply(FusedFormula formula, const Stack& arguments, Stack& stack,
             c10::function_ref<void()> run) {
    const bool needs_history = c10::GradMode::is_enabled();
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    Stack results;
    {
      const c10::NoGradGuard no_grad;
      is_in_formula_ = true;
      const auto leave = c10::make_scope_exit([this] { is_in_formula_ = false; });
      results = formula(arguments);
    }
    if (results.empty()) return false;
    if (!needs_history) {
      torch::jit::drop(stack, arguments.size());
      std::ranges::move(results, std::back_inserter(stack));
      return true;
    }
    const size_t first = stack.size() - arguments.size();
    run();
    auto result = results.begin();
    for (const c10::IValue& real : std::span(stack).subspan(first))
      hold(node_of((result++)->toTensor().to(real.toTensor().scalar_type())), real.toTensor());
    for (size_t i = kFirstStatistic; result != results.end(); ++i)
      note_update(node_of(arguments[i].toTensor()), node_of((result++)->toTensor()));
    return true;
  }

  void record(const OperatorFacts& facts, const Stack& arguments, CallArguments call,
              c10::ArrayRef<c10::IValue> results) {
    static const Operator& reshape = Operator::named("aten::reshape");
    constexpr Words kViews(
        "aten.view.default aten._unsafe_view.default aten._reshape_alias.default");
    constexpr Words kOverwrites("fill_ zero_ copy_");
    const Operator* op = facts.op;
    // Numbers that it was given in any other way would be missing from the graph.
    for (size_t i = kOverwrites.contains(bare_name(*op)) ? 1 : 0; i < arguments.size(); ++i) {
      TORCH_CHECK(has_trait(*op, Trait::ReadsShapeOnly) ||
                      !any_tensor_in(arguments[i], [&](auto& t) { return memory_of(t).is_unset; }),
                  op->path(), " reads memory that no operator has set");
    }
    const Positions written = facts.written(arguments);
    if (!written.empty() && op->path() == "aten.native_batch_norm.default")
      return record_batch_norm(arguments, std::move(call), results);
    if (!written.empty()) op = prepare_write(*op, arguments, written);
    if (kViews.contains(op->path())) {
      op = &reshape;  // A plan's layouts may allow no view.
      call.args.resize(2);
    }
    Node* node = append(op, std::move(call.args), std::move(call.kwargs));
    bind(node, results.size() == 1 ? results[0] : c10::ivalue::Tuple::create(results.vec()));
    if (facts.is_unset) memory_of(results[0].toTensor()).is_unset = true;
  }

  /// Gives the operator that has the same result, and writes nothing.
  const Operator* prepare_write(const Operator& op, const Stack& arguments,
                                const Positions& written) {
    const Operator* twin = functional_twin(op);
    TORCH_CHECK(twin != nullptr && written == Positions{0} && arguments[0].isTensor() &&
                    op.schema().name().ends_with('_'),
                op.path(), " writes to its arguments");
    const at::Tensor& target = arguments[0].toTensor();
    const auto promotes = [&](const at::Tensor& other) {
      return other.dim() > 0 && op.handle().hasTag(at::Tag::pointwise) &&
             c10::promoteTypes(other.scalar_type(), target.scalar_type()) != target.scalar_type();
    };
    Memory& memory = memory_of(target);
    TORCH_CHECK(!memory.is_input && !any_tensor_in(arguments, promotes), op.path(),
                " has to write in place");
    memory.is_unset = false;
    memory.results.clear();
    ++memory.writes;
    return twin;
  }

  void record_batch_norm(const Stack& arguments, CallArguments call,
                         c10::ArrayRef<c10::IValue> results) {
    static const Operator& functional =
        Operator::named("aten::_native_batch_norm_legit_functional");
    Stack all = results.vec();
    all.insert(all.end(), {arguments[kFirstStatistic], arguments[kFirstStatistic + 1]});
    Node* node = append(&functional, call.args);
    bind(node, c10::ivalue::Tuple::create(all));
    for (const size_t i : {kFirstStatistic, kFirstStatistic + 1})
      note_update(call.args[i].node(), node_of(arguments[i].toTensor()));
  }

  void note_update(const Node* statistic, Node* value) {
    const auto input = std::ranges::find(joint_.inputs, statistic);
    TORCH_CHECK(input != joint_.inputs.end(), "a batch norm writes to what the graph has made");
    joint_.updates.emplace(input - joint_.inputs.begin(), value);
  }

  JointGraph& joint_;
  std::unordered_map<const c10::TensorImpl*, Binding> bindings_;
  std::unordered_map<const c10::StorageImpl*, Memory> memory_;
  bool is_in_formula_ = false;
};

/// A call that means the same and suits any layout, if this one does not.
c10::IValue run_call(const Node& node, Stack args) {
  const std::string_view name = operation_of(node);
  if (name == "view" && args[1].isList()) return args[0].toTensor().reshape(args[1].toDimVector());
  if (name == "view_as") return args[0].toTensor().reshape_as(args[1].toTensor());
  if (name == "adaptive_avg_pool2d" && args[1].toDimVector() == c10::DimVector{1, 1})
    return args[0].toTensor().mean({-2, -1}, /*keepdim=*/true);
  return call_function(node.target(), std::move(args));
}

at::Tensor run_forward(JointRecorder& recorder, const Graph& forward,
                       const std::vector<bool>& in_place, const std::vector<at::Tensor>& leaves) {
  const std::vector<const Node*> last = last_readers(forward);
  Interpreter values;
  auto leaf = leaves.begin();
  auto writes = in_place.begin();
  for (const Node& node : forward.nodes()) {
    if (node.opcode() == Opcode::Placeholder) values[node] = *leaf++;
    if (!node.is_call()) continue;
    recorder.set_origin(node.origin);
    Stack args = values.operands(node);
    // If an earlier call has saved it, the backward pass must fail as eager's does.
    if (*writes++) args[0].toTensor().unsafeGetTensorImpl()->bump_version();
    values[node] = run_call(node, std::move(args));
    for (const Use& use : node.inputs()) {
      if (last[use.value->id()] == &node) values[*use.value] = {};
    }
  }
  return values[*results_of(forward)[0].node()].toTensor();
}

/// With a version of its own. One that a call writes to is a copy.
at::Tensor leaf_like(const at::Tensor& tensor, const Node& input) {
  TORCH_CHECK(!tensor.is_inference(), "an input was made in inference mode");
  const at::Tensor data = tensor.variable_data();
  return (is_written(input) ? data.clone() : data).set_requires_grad(tensor.requires_grad());
}

}  // namespace

JointGraph record_joint(const Graph& forward, const std::vector<bool>& in_place,
                        const Stack& inputs) {
  // A cast that autocast remembers would come from nowhere.
  const auto restore = c10::make_scope_exit([caches = at::autocast::is_autocast_cache_enabled()] {
    at::autocast::set_autocast_cache_enabled(caches);
  });
  at::autocast::set_autocast_cache_enabled(false);
  std::vector<at::Tensor> leaves;
  autograd::edge_list wanted;
  const Node* input = forward.root();
  for (const c10::IValue& value : inputs) {
    leaves.push_back(leaf_like(value.toTensor(), *(input = input->next())));
    if (leaves.back().requires_grad()) wanted.push_back(gradient_edge(leaves.back()));
  }
  const TensorSpec& spec = *results_of(forward)[0].node()->value.tensor();
  const Layout eager{spec.dtype, plan::Dims(c10::asIntArrayRefUnchecked(spec.sizes)),
                     plan::Dims(c10::asIntArrayRefUnchecked(spec.strides))};
  const at::Tensor seed = spec.requires_grad ? eager.allocate().fill_(1) : at::Tensor();

  JointGraph joint;
  JointRecorder recorder(joint);
  input = forward.root();
  for (const at::Tensor& leaf : leaves)
    joint.inputs.push_back(recorder.add_input(leaf, (input = input->next())->name().str()));
  const at::Tensor result = run_forward(recorder, forward, in_place, leaves);
  TORCH_CHECK(result.scalar_type() == spec.dtype && result.requires_grad() == spec.requires_grad,
              "its result has changed");
  joint.result = recorder.laid_out(result, eager);
  joint.gradients.resize(inputs.size());
  joint.is_saved.resize(joint.graph->id_limit());
  if (!seed.defined()) return joint;

  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  joint.seed = recorder.add_input(seed, "grad");
  // Python's engine would refuse a graph that holds the GIL.
  const std::vector<at::Tensor> gradients = autograd::Engine::get_base_engine().execute(
      {gradient_edge(result)}, {seed}, /*keep_graph=*/false, /*create_graph=*/false,
      /*accumulate_grad=*/false, wanted);
  for (size_t i = 0, next = 0; i < leaves.size(); ++i) {
    const at::Tensor& leaf = leaves[i];
    const at::Tensor gradient = leaf.requires_grad() ? gradients[next++] : at::Tensor();
    // In this layout a parameter takes it without a copy.
    if (gradient.defined())
      joint.gradients[i] = recorder.laid_out(
          gradient, Layout::dense(leaf.scalar_type(), leaf.sizes(), leaf.strides()));
  }
  return joint;
}

}  // namespace fxx::training
