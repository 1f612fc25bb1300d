// The planner interprets the graph once. A value is then one of three things: *known*, so that what
// is made of known values alone is computed here; a stand-in; or *boxed*, if it is no plannable
// tensor or the plan does not know its size. Boxed tensors keep the layouts that eager gives them.
#include "fxx/plan/planner.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <map>
#include <ranges>

#include "fxx/interpreter/executor.h"
#include "fxx/interpreter/input_check.h"
#include "fxx/interpreter/interpreter.h"
#include "fxx/ir/interrupts.h"
#include "fxx/ops/traits.h"
#include "fxx/passes/dequantization.h"
#include "fxx/passes/effects.h"
#include "fxx/plan/liveness.h"
#include "fxx/plan/rule.h"
#include "fxx/plan/rules/attention.h"
#include "fxx/shape/fake_tensor.h"
#include "fxx/shape/tensors.h"

namespace fxx::plan {
namespace {

bool holds_stand_in(const c10::IValue& value) {
  return std::ranges::any_of(tensors_in(value), Buffers::is_stand_in);
}

class Planner final : public Interpreter {
 public:
  Planner(const Program& program, const Stack& inputs, Weights& weights, StridePolicy strides,
          std::vector<bool> open)
      : graph_(*program.graph),
        strides_(strides),
        liveness_(graph_),
        sizes_(program.dimensions, false),
        weights_(weights),
        code_casts_(find_code_casts(graph_)),
        boxed_(graph_.id_limit()),
        absorbed_(graph_.id_limit()) {
    plan_.graph = program.graph;
    plan_.slot_count = graph_.id_limit();
    open.resize(inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (!open[i]) sizes_.observe(inputs[i], program.inputs[i].placeholder->value, {});
    }
    for (size_t i = 0; i < inputs.size(); ++i) {
      const auto update = std::ranges::find(program.updates, i, &Program::Update::input);
      const bool is_updated = update != program.updates.end();
      const bool varies = program.inputs[i].kind == InputKind::User || is_updated;
      const Node& node = *program.inputs[i].placeholder;
      if (open[i]) {
        if (!node.uses().empty()) add_boxed_input(i, node);
      } else if (!varies && inputs[i].isTensor() && is_fake(inputs[i].toTensor())) {
        const at::Tensor& packed = inputs[i].toTensor();
        (*this)[node] = Layout::of(packed).on(packed.storage());
      } else if (!varies || !inputs[i].isTensor()) {
        (*this)[node] = inputs[i];
      } else if (!node.uses().empty()) {
        add_input(i, node, is_updated && update->in_place);
      }
    }
  }

  Plan finish() && {
    for (const Node& node : graph_.nodes()) {
      builder_.node = &node;
      if (node.opcode() != Opcode::Placeholder && !absorbed_[node.id()]) run(node);
      if (node.opcode() != Opcode::Output) retire_values(node);
    }
    builder_.finish(plan_);
    mark_spent_slots();
    constexpr size_t kBytesPerNode = 1024;
    plan_.own_bytes = graph_.node_count() * kBytesPerNode;
    for (const auto& [address, folded] : folded_)
      plan_.own_bytes += folded.expired() ? 0 : address->nbytes();
    return std::move(plan_);
  }

 private:
  class NodeSite;

  void add_input(size_t position, const Node& node, bool is_updated) {
    const std::optional<Layout> layout = recorded(node.value, strides_);
    if (!layout) return add_boxed_input(position, node);
    const at::Tensor input = builder_.buffers.add(*layout, Buffer::Kind::Given);
    builder_.buffers[input].is_input = true;
    builder_.buffers[input].is_updated = is_updated;
    plan_.inputs.emplace_back(position, builder_.buffers.view_of(input));
    (*this)[node] = input;
  }

  void add_boxed_input(size_t position, const Node& node) {
    plan_.inputs.emplace_back(position, node.id());
    boxed_[node.id()] = true;
  }

  /// Whether the current node may write over `tensor`, which fills a buffer that no later one
  /// reads.
  bool is_last_reader(const at::Tensor& tensor) {
    if (!Buffers::is_stand_in(tensor) || !tensor.is_non_overlapping_and_dense()) return false;
    const Buffer& buffer = builder_.buffers[tensor];
    return (buffer.kind == Buffer::Kind::Arena || buffer.is_updated) &&
           buffer.bytes == tensor.nbytes() && liveness_.is_read_last_by(tensor, *builder_.node);
  }

  /// Nothing unless the value is a plannable tensor whose sizes follow from those of the inputs.
  std::optional<Layout> recorded(const Value& value,
                                 StridePolicy kind = StridePolicy::Dense) const {
    const TensorSpec* spec = value.tensor();
    if (spec == nullptr || !spec->format.is_strided()) return std::nullopt;
    Dims sizes;
    Dims strides;
    for (size_t d = 0; d < spec->sizes.size(); ++d) {
      const std::optional<c10::SymInt> size = sizes_.expected(spec->sizes[d]);
      const std::optional<c10::SymInt> stride = sizes_.expected(spec->strides[d]);
      if (!size || !stride) return std::nullopt;
      sizes.push_back(size->expect_int());
      strides.push_back(stride->expect_int());
    }
    if (!is_plannable(spec->dtype, sizes, spec->device)) return std::nullopt;
    return kind == StridePolicy::Exact ? Layout{spec->dtype, sizes, strides}
                                       : Layout::dense(spec->dtype, sizes, strides);
  }

  /// Whether the value is a plannable tensor, or several.
  bool has_layouts(const Value& value) const {
    const auto* items = value.items();
    return items != nullptr
               ? std::ranges::all_of(*items, [&](auto& item) { return recorded(item).has_value(); })
               : recorded(value).has_value();
  }

  /// Drops the values that no call after `node` reads, or finishes them if they are results. Work
  /// that waited for the output would hold all its inputs until then.
  void retire_values(const Node& node) {
    const auto retire = [&](const Node& value) {
      if (!liveness_.ends_at(value, node)) return;
      c10::IValue& held = (*this)[value];
      if (!liveness_.is_result(value)) {
        held = {};
      } else if (held.isTensor() && strides_ == StridePolicy::Exact) {
        held = made_new(value);
      }
    };
    liveness_.note(node, (*this)[node]);
    retire(node);
    for (const Use& use : node.inputs()) retire(*use.value);
    builder_.close_unread([&](const at::Tensor& t) { return liveness_.is_read_after(t, node); });
  }

  bool reads_boxed(const Node& node) const {
    return std::ranges::any_of(node.inputs(), [&](auto& use) { return boxed_[use.value->id()]; });
  }

  void run(const Node& node) override {
    if (const auto* body = node.value.graph()) {
      (*this)[node] = as_function([executor = std::make_shared<Executor>(*body)](const Stack& in) {
        return executor->run(in);
      });
      return;
    }
    const std::string_view name = operation_of(node);
    std::string_view reason = "since an input is empty, complex, or of a size that varies";
    if (const c10::Scalar* number = node.value.number();
        number != nullptr && reads_boxed(node) && name == "sym_size") {
      // Another input has this size too.
      if (const std::optional<c10::SymInt> size = sizes_.expected(number->toSymInt())) {
        (*this)[node] = size->expect_int();
        return;
      }
    }
    if (node.is_call() && !reads_boxed(node)) {
      // It checks what the plan has made sure of, or strides, which are the plan's own business.
      if (name == "_assert_tensor_metadata") return;
      const Stack args = operands(node);
      if (runs_now(node, name, args)) return run_now(node, args);
      const Operator* op = operator_of(node);
      const Rule* rule = op != nullptr ? Rules::find(*op) : nullptr;
      if (rule != nullptr && apply_rule(*rule, node, args)) return;
      reason = rule != nullptr ? "since its kernel does not suit these dtypes, sizes or options"
                               : "since fxx has no kernel for it";
    }
    if (!add_write(node)) add_call(node, reason);
  }

  /// A rule trusts the recorded dtypes and sizes. A factory gives another dtype under another
  /// default, and sizes that export has found by probing may not hold.
  void run_now(const Node& node, const Stack& args) {
    poll_interrupts();
    const c10::IValue& value = (*this)[node] = call_function(node.target(), args);
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      const auto is_base = [&](const at::Tensor& t) { return storage_of(t) == storage_of(tensor); };
      if (tensor.has_storage() && !any_tensor_in(args, is_base))
        folded_.emplace(storage_of(tensor), tensor.storage().getWeakStorageImpl());
    });
    const TensorSpec* spec = node.value.tensor();
    if (spec == nullptr || !value.isTensor() || !value.toTensor().defined()) return;
    const std::optional<Layout> layout = recorded(node.value);
    TORCH_CHECK(value.toTensor().scalar_type() == spec->dtype &&
                    (!layout || value.toTensor().sizes().equals(layout->sizes)),
                "'", node.name().str(), "' has another dtype or shape than it was exported with");
  }

  bool runs_now(const Node& node, std::string_view name, const Stack& args) {
    if (const std::optional<Builtin> builtin = builtin_of(node)) return !is_control_flow(*builtin);
    const bool is_pure = !name.empty() && (effects_.of(node).is_pure() || name == "_assert_scalar");
    // A result that is no buffer could not be made anew for each call.
    if (!is_pure || code_casts_[node.id()] ||
        (strides_ == StridePolicy::Exact && !has_layouts(node.value)))
      return false;
    if (std::ranges::none_of(args, holds_stand_in) || has_trait(node, Trait::ReadsShapeOnly))
      return true;
    return has_trait(node, Trait::RestridesOnly) &&
           std::ranges::none_of(std::span(args).subspan(1), holds_stand_in) &&
           has_layouts(node.value);
  }

  bool apply_rule(const Rule& rule, const Node& node, const Stack& args);

  /// Whether a call may see how its inputs lie in memory, or keep them.
  bool is_sensitive(const Node& node) {
    const std::string_view name = operation_of(node);
    return operator_of(node) == nullptr || name.empty() || name == "view" ||
           !effects_.of(node).is_pure() || reads_boxed(node);
  }

  /// The tensor of `input` as eager has it, in memory that the arena will not reuse.
  at::Tensor handed_over(const Node& input) {
    at::Tensor tensor = (*this)[input].toTensor();
    const std::optional<Layout> layout = recorded(input.value);
    if (!layout || !is_plannable(tensor)) return tensor;
    tensor =
        builder_.conform(tensor, Layout::dense(layout->dtype, tensor.sizes(), layout->strides));
    if (!Buffers::is_stand_in(tensor)) return tensor;
    const bool is_new_result = strides_ == StridePolicy::Exact && liveness_.is_result(tensor);
    if (is_new_result || builder_.buffers[tensor].bytes > tensor.nbytes()) {
      const at::Tensor part = tensor;
      builder_.copy(part, tensor = builder_.buffers.add(Layout::of(part)));
    }
    Buffer& buffer = builder_.buffers[tensor];
    if (buffer.kind == Buffer::Kind::Arena) buffer.kind = Buffer::Kind::Allocated;
    return tensor;
  }

  /// The tensor of `result` with its recorded strides, in memory that no other has.
  at::Tensor made_new(const Node& result) {
    at::Tensor tensor = (*this)[result].toTensor();
    const std::optional<Layout> layout = recorded(result.value, StridePolicy::Exact);
    if (!layout) return tensor;
    if (Buffers::is_stand_in(tensor) && layout->fits(tensor)) {
      Buffer& buffer = builder_.buffers[tensor];
      if (buffer.bytes == layout->bytes() &&
          (buffer.kind == Buffer::Kind::Arena || new_results_.erase(storage_of(tensor)) > 0)) {
        if (buffer.kind == Buffer::Kind::Arena) buffer.kind = Buffer::Kind::Allocated;
        return layout->on(tensor.storage());
      }
    }
    at::Tensor copy = builder_.buffers.add(*layout, Buffer::Kind::Allocated);
    builder_.copy(tensor, copy);
    return copy;
  }

  static bool takes_any_order(const Node& node) {
    return has_trait(node, Trait::KeepsOrder) || has_trait(node, Trait::TakesAnyOrder) ||
           operator_of(node)->handle().hasTag(at::Tag::pointwise);
  }

  /// The tensor of `input` with its dimensions in eager's order, which decides ATen's rounding.
  at::Tensor in_accurate_order(const Node& input, const Node& reader) {
    at::Tensor tensor = (*this)[input].toTensor();
    std::optional<Layout> layout = recorded(input.value);
    if (!layout || !is_plannable(tensor) || !tensor.is_floating_point()) return tensor;
    // Only the example may have had the channels last.
    if (operation_of(reader).ends_with("group_norm"))
      layout = Layout::contiguous(tensor.scalar_type(), tensor.sizes());
    return layout->has_order_of(tensor) ? tensor : builder_.conform(tensor, *layout);
  }

  void pass(Step& step, FallbackCall& call, uint32_t slot, const c10::IValue& value) {
    if (value.isTensor() && Buffers::is_stand_in(value.toTensor())) {
      step.reads.push_back(builder_.read(value.toTensor()));
      call.inputs.push_back({slot, builder_.buffers.view_of(value.toTensor())});
    } else {
      TORCH_CHECK(!holds_stand_in(value), "a list of tensors is passed on whole");
      call.inputs.push_back({slot, value});
    }
    call.spent_slots.push_back(slot);
  }

  at::Tensor expect(Step& step, FallbackCall& call, size_t index, const Layout& layout) {
    at::Tensor result = builder_.buffers.add(layout, Buffer::Kind::Given);
    call.results.push_back({index, builder_.buffers.view_of(result)});
    step.writes.push_back(builder_.buffers.id_of(result));
    return result;
  }

  /// The layout of each result that is read, by its index. Nothing if they must stay boxed.
  std::optional<std::map<size_t, Layout>> wanted_results(const Node& node) const {
    std::map<size_t, Layout> layouts;
    for (const Use& use : node.uses()) {
      const bool is_item = node.value.items() != nullptr;
      if (is_item && builtin_of(*use.user) != Builtin::GetItem) return std::nullopt;
      const std::optional<Layout> layout = recorded(is_item ? use.user->value : node.value);
      if (!layout) return std::nullopt;
      layouts.emplace(is_item ? use.user->args()[1].constant()->toInt() : 0, *layout);
    }
    return layouts;
  }

  /// A wrong guess costs a copy.
  Layout likely_layout(const Node& node, const Layout& eager) {
    const Operator* op = operator_of(node);
    const Node* first = op != nullptr && !node.args().empty() ? node.args()[0].node() : nullptr;
    if (first == nullptr || !(*this)[*first].isTensor()) return eager;
    const at::Tensor& model = (*this)[*first].toTensor();
    const bool follows =
        has_trait(*op, Trait::KeepsOrder) || op->handle().hasTag(at::Tag::pointwise);
    return follows && is_plannable(model) && model.dim() == std::ssize(eager.sizes)
               ? Layout::dense(eager.dtype, eager.sizes, model.strides())
               : eager;
  }

  /// A functional write to a few elements would copy all the others, as of a cache.
  bool add_write(const Node& node) {
    static const std::unordered_map<std::string_view, std::string_view> twins = {
        {"aten.index_copy.default", "aten::index_copy_"},
        {"aten.index_put.default", "aten::index_put_"},
        {"aten.index_add.default", "aten::index_add_"},
        {"aten.scatter.src", "aten::scatter_.src"}};
    const Operator* op = operator_of(node);
    const auto twin = op != nullptr ? twins.find(op->path()) : twins.end();
    if (twin == twins.end() || reads_boxed(node)) return false;
    const Stack args = operands(node);
    const at::Tensor& whole = args[0].toTensor();
    const auto shares = [&](const at::Tensor& other) {
      return storage_of(other) == storage_of(whole);
    };
    if (!is_last_reader(whole) || any_tensor_in(c10::ArrayRef(args).slice(1), shares)) return false;
    builder_.prepare_write(whole);
    Step step{.node = &node, .writes = {builder_.buffers.id_of(whole)}};
    FallbackCall call{.target = &Operator::named(twin->second),
                      .operands = plan_operands(node),
                      .reason = "which writes in place"};
    for (const Use& use : node.inputs()) pass(step, call, use.value->id(), (*this)[*use.value]);
    step.task = std::move(call);
    builder_.emit(std::move(step));
    (*this)[node] = whole;
    return true;
  }

  void add_call(const Node& node, std::string_view reason) {
    const auto layouts = wanted_results(node);
    const bool sensitive = !layouts || is_sensitive(node);
    Step step{&node};
    FallbackCall call{.target = node.target(), .operands = plan_operands(node), .reason = reason};
    if (const Operator* op = operator_of(node); op != nullptr && reads_boxed(node)) {
      call.target = for_any_sizes(op);
      call.lacks_sizes = !may_alias(*op) && Rules::find(*op) != nullptr;
    }
    for (const Use& use : node.inputs()) {
      const Node& input = *use.value;
      if (boxed_[input.id()]) continue;
      c10::IValue value = (*this)[input];
      const bool is_finished = node.opcode() == Opcode::Output && strides_ == StridePolicy::Exact;
      if (value.isTensor() && !is_finished && (sensitive || !takes_any_order(node)))
        value = sensitive ? handed_over(input) : in_accurate_order(input, node);
      pass(step, call, input.id(), value);
    }
    if (!layouts) {
      call.boxed_result = node.id();
      boxed_[node.id()] = true;
    } else if (!layouts->empty()) {
      Stack results(layouts->rbegin()->first + 1);
      for (const auto& [index, layout] : *layouts)
        results[index] =
            expect(step, call, index, sensitive ? layout : likely_layout(node, layout));
      (*this)[node] = node.value.items() != nullptr ? c10::ivalue::Tuple::create(std::move(results))
                                                    : results[0];
      if (const Operator* op = operator_of(node); op != nullptr && !may_alias(*op))
        for_each_tensor((*this)[node], [&](auto& t) { new_results_.insert(storage_of(t)); });
    }
    step.task = std::move(call);
    builder_.emit(std::move(step));
  }

  void mark_spent_slots() {
    std::vector<bool> read_later(graph_.id_limit());
    for (Step& step : std::views::reverse(plan_.steps)) {
      FallbackCall* call = std::get_if<FallbackCall>(&step.task);
      for (const Use& use : call != nullptr ? step.node->inputs() : std::span<const Use>()) {
        const uint32_t slot = use.value->id();
        if (boxed_[slot] && !read_later[slot]) call->spent_slots.push_back(slot);
        read_later[slot] = true;
      }
    }
  }

  using Storage = const c10::StorageImpl*;

  const Graph& graph_;
  StridePolicy strides_;
  Liveness liveness_;
  InputCheck sizes_;
  Weights& weights_;
  EffectAnalysis effects_;
  std::vector<bool> code_casts_;
  std::vector<bool> boxed_;
  std::vector<bool> absorbed_;               ///< By the step of an earlier node.
  ska::flat_hash_set<Storage> new_results_;  ///< Of calls, unless the plan returns them.
  std::unordered_map<Storage, c10::weak_intrusive_ptr<c10::StorageImpl>> folded_;
  Builder builder_{weights_};
  Plan plan_;
};

class Planner::NodeSite final : public Site {
 public:
  NodeSite(Planner& planner, const Node& node, const Stack& args, const Layout& layout)
      : Site(planner.builder_, planner.weights_, args, layout), last(&node), planner_(planner) {}

  bool is_last_reader(const at::Tensor& tensor) override { return planner_.is_last_reader(tensor); }

  std::optional<Follower> follower() override {
    if (last->user_count() != 1) return std::nullopt;
    const Node& user = *(*last->uses().begin()).user;
    const Operator* op = operator_of(user);
    if (op == nullptr || std::ranges::any_of(user.args(), &Argument::sequence)) return std::nullopt;
    const auto is_known = [&](const Use& use) {
      return use.value == last || planner_[*use.value].isTensor();
    };
    if (!std::ranges::all_of(user.inputs(), is_known)) return std::nullopt;
    return Follower{op->path(), planner_.operands(user)};
  }

  void absorb_follower() override {
    last = (*last->uses().begin()).user;
    planner_.absorbed_[last->id()] = true;
  }

  at::Tensor call(std::string_view name, const Stack& arguments, const Layout& layout) override {
    Step step{builder.node};
    FallbackCall call{.target = &Operator::named(name),
                      .reason = "which is quicker for these sizes"};
    for (const c10::IValue& argument : arguments) {
      const auto slot = static_cast<uint32_t>(planner_.graph_.id_limit() + call.operands.size());
      planner_.plan_.slot_count = std::max<size_t>(planner_.plan_.slot_count, slot + 1);
      planner_.pass(step, call, slot, argument);
      call.operands.push_back({.kind = Operand::Kind::Move, .slot = slot});
    }
    at::Tensor result = planner_.expect(step, call, 0, layout);
    step.task = std::move(call);
    builder.emit(std::move(step));
    return result;
  }

  const Node* last;  ///< Whose result the rule gives.

 private:
  Planner& planner_;
};

bool Planner::apply_rule(const Rule& rule, const Node& node, const Stack& args) {
  const auto* items = node.value.items();
  if (items != nullptr && (items->empty() || !wanted_results(node))) return false;
  const std::optional<Layout> layout = recorded(items != nullptr ? items->front() : node.value);
  if (!layout || !std::ranges::all_of(tensors_in(args), [](auto& t) { return is_plannable(t); }))
    return false;
  NodeSite site(*this, node, args, *layout);
  const at::Tensor result = rule(site);
  if (!result.defined()) return false;
  Stack& results = site.later_results;
  results.emplace(results.begin(), result);
  (*this)[*site.last] = items != nullptr ? c10::ivalue::Tuple::create(results) : results[0];
  liveness_.note(*site.last, (*this)[*site.last]);
  return true;
}

}  // namespace

Plan make_plan(const Program& program, const Stack& inputs, Weights& weights,
               const Options& options) {
  const c10::InferenceMode lasting_constants(false);
  const c10::NoGradGuard no_grad;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  Plan plan = Planner(program, inputs, weights, options.strides, options.open).finish();
  assign_memory(plan, options.largest_in_arena);
  return plan;
}

const Rule* Rules::find(const Operator& op) {
  static const Rules all = [] {
    Rules rules;
    for (const auto add :
         {add_pointwise_rules, add_row_rules, add_movement_rules, add_product_rules,
          add_image_rules, add_norm_rules, add_attention_rules, add_quantized_rules})
      add(rules);
    return rules;
  }();
  const auto found = all.rules_.find(op.path());
  return found != all.rules_.end() ? &found->second : nullptr;
}

void Rules::add(std::initializer_list<std::string_view> names, const Rule& rule,
                std::string_view space) {
  for (const std::string_view name : names) {
    const bool has_overload = name.find('.') != std::string_view::npos;
    rules_.emplace(c10::str(space, '.', name, has_overload ? "" : ".default"), rule);
  }
}

}  // namespace fxx::plan
