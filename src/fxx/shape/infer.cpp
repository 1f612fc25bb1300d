#include "fxx/shape/infer.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/edge.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/library.h>

#include <algorithm>
#include <mutex>

#include "fxx/ir/refusal.h"
#include "fxx/ir/words.h"
#include "fxx/ops/torch_versions.h"
#include "fxx/shape/probe.h"
#include "fxx/shape/rule.h"
#include "fxx/shape/symbolic.h"
#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

thread_local Inference* running = nullptr;

bool is_aten(const c10::OperatorHandle& op) {
  return op.operator_name().name.starts_with("aten::");
}

c10::ArrayRef<c10::IValue> arguments_on(const Stack& stack, const c10::OperatorHandle& op) {
  return torch::jit::last(stack, op.schema().arguments().size());
}

template <class Values>
void replace_arguments(Stack& stack, const c10::OperatorHandle& op, Values results) {
  torch::jit::drop(stack, op.schema().arguments().size());
  std::ranges::move(results, std::back_inserter(stack));
}

const Inference& require_inference() {
  const Inference* inference = Inference::current();
  if (inference == nullptr) refuse(Reason::StrayTensor);
  return *inference;
}

class RuleKernel final : public c10::OperatorKernel {
 public:
  explicit RuleKernel(Rule rule) : rule_(rule) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/, Stack* stack) const {
    require_inference();
    replace_arguments(*stack, op, rule_(BoundCall(op.schema(), arguments_on(*stack, op))));
  }

 private:
  Rule rule_;
};

/// A structured operator sizes its results in C++ and then calls its `out` variant to fill them.
/// Those results are all we want, so that call has nothing left to do.
std::optional<Results> presized_outputs(const BoundCall& call) {
  Results outputs;
  for (size_t i = 0; i < call.arguments().size(); ++i) {
    if (!call.schema().arguments()[i].is_out()) continue;
    const c10::IValue& out = call.arguments()[i];
    if (!out.isTensor() || out.toTensor().sym_sizes() == c10::SymIntArrayRef({0})) return {};
    outputs.push_back(out);
  }
  if (outputs.empty() || outputs.size() != call.schema().returns().size()) return {};
  return outputs;
}

void without_rule(const c10::OperatorHandle& op, Stack* stack) {
  const Inference& inference = require_inference();
  const BoundCall call(op.schema(), arguments_on(*stack, op));
  if (call.schema().returns().empty()) return replace_arguments(*stack, op, Results());
  if (!inference.has_out_arguments()) {
    if (std::optional<Results> outputs = presized_outputs(call)) {
      return replace_arguments(*stack, op, std::move(*outputs));
    }
  }
  replace_arguments(*stack, op, run_meta_kernel(op, call.arguments()));
}

/// For results that were made without passing through autograd.
Stack joined_to_autograd(Stack results, c10::ArrayRef<c10::IValue> arguments) {
  if (c10::GradMode::is_enabled() && any_tensor_in(arguments, &at::Tensor::requires_grad)) {
    for_each_tensor(results, [](const at::Tensor& result) {
      if (!result.requires_grad()) make_differentiable(result);
    });
  }
  return results;
}

/// Whether an operator writes to its first argument and returns it with its shape unchanged.
bool is_in_place(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  if (!schema.name().ends_with('_') || schema.returns().size() != 1) return false;
  const c10::AliasInfo* alias = schema.returns()[0].alias_info();
  return alias != nullptr && alias->isWrite() && !op.hasTag(at::Tag::inplace_view) &&
         schema.name().find("resize") == std::string::npos && schema.name() != "aten::set_";
}

Rule rule_for_family(const c10::OperatorHandle& op) {
  if (is_in_place(op)) return in_place_rule;
  const bool pointwise = op.hasTag(at::Tag::pointwise) && !op.schema().is_mutable();
  return pointwise ? pointwise_rule : nullptr;
}

Rule named_rule(const c10::OperatorName& name) {
  const auto found = rules_by_name().find(c10::toString(name));
  return found != rules_by_name().end() ? found->second : nullptr;
}

void register_once() {
  // The libraries are never freed: fake tensors may be touched until the process ends.
  const auto library = [](const char* space) {
    return new torch::Library(torch::Library::IMPL, space, kShapeKey, __FILE__, __LINE__);
  };
  static torch::Library* fallback = library("_");
  static torch::Library* aten = library("aten");
  fallback->fallback(torch::CppFunction::makeFromBoxedFunction<&without_rule>());

  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op || !is_aten(*op) ||
        op->hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd)) {
      continue;
    }
    const Rule named = named_rule(name);
    if (const Rule rule = named != nullptr ? named : rule_for_family(*op)) {
      aten->impl(c10::toString(name).c_str(),
                 torch::CppFunction::makeFromBoxedFunctor(std::make_unique<RuleKernel>(rule)));
    }
  }
}

bool is_for_lack_of_a_number(const Refusal& refusal) {
  return refusal.reason() == Reason::BranchOnData || refusal.reason() == Reason::NumberFromData;
}

Stack infer_directly(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                     c10::ArrayRef<c10::IValue> arguments) {
  if (const Rule rule = find_sparse_rule(Operator::of(op), arguments)) {
    const Results results = rule(BoundCall(op.schema(), arguments));
    return joined_to_autograd(Stack(results.begin(), results.end()), arguments);
  }
  if (any_tensor_in(arguments, is_fake)) keys = keys.add(kShapeKey);
  try {
    Stack stack = arguments.vec();
    infer_nested(op, keys, stack);
    return stack;
  } catch (const Refusal& refusal) {
    if (!is_for_lack_of_a_number(refusal)) throw;
  } catch (const std::exception& error) {
    if (!touched_fake_memory(error) &&
        !(wanted_plain_sizes(error) && named_rule(op.operator_name())))
      throw;
  }
  // A composite kernel wanted data, often only to validate it. On the meta device it knows not to.
  if (const Rule rule = named_rule(op.operator_name())) {
    const Results results = rule(BoundCall(op.schema(), arguments));
    return joined_to_autograd(Stack(results.begin(), results.end()), arguments);
  }
  return joined_to_autograd(run_meta_kernel(op, arguments), arguments);
}

/// Whether a -1 among the sizes of a view is ambiguous depends on the others. A kernel that asks
/// gets no answer, so the call is given the size itself.
std::optional<Stack> without_minus_one(const Operator& op, c10::ArrayRef<c10::IValue> arguments) {
  static constexpr Words kReshapes(
      "aten.view.default aten.reshape.default aten._unsafe_view.default aten.view_copy.default");
  if (!kReshapes.contains(op.path())) return std::nullopt;
  Sizes sizes = BoundCall(op.schema(), arguments).sizes(op.schema().arguments()[1].name());
  c10::SymInt* open = nullptr;
  c10::SymInt others = 1;
  for (c10::SymInt& size : sizes) {
    if (open == nullptr && size.maybe_as_int() == -1) {
      open = &size;
    } else {
      others *= size;
    }
  }
  const c10::SymInt count = arguments[0].toTensor().sym_numel();
  if (open == nullptr || !expect(others.sym_gt(0)) || !expect((count % others).sym_eq(0)))
    return std::nullopt;
  *open = count / others;
  return Stack{arguments[0], c10::SymIntArrayRef(sizes)};
}

}  // namespace

Inference::Inference(std::shared_ptr<ExprPool> pool, bool has_out_arguments)
    : pool_(std::move(pool)),
      has_out_arguments_(has_out_arguments),
      outer_(std::exchange(running, this)) {}

Inference::~Inference() { running = outer_; }

Inference* Inference::current() { return running; }

c10::Scalar Inference::unknown_number(NumberKind kind) const {
  return Symbolic::scalar(pool_, pool_->symbol(kind));
}

c10::SymInt Inference::unknown_size(Range range) const { return unknown_int(pool_, range); }

void infer_nested(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack& stack) {
  const c10::ArrayRef<c10::IValue> arguments = arguments_on(stack, op);
  // The composite kernel of a custom operator is its real body, which needs real data.
  if (!is_aten(op) && op.hasKernelForDispatchKey(c10::DispatchKey::Meta)) {
    if (op.schema().returns().empty()) return replace_arguments(stack, op, Results());
    return replace_arguments(stack, op,
                             joined_to_autograd(run_meta_kernel(op, arguments), arguments));
  }
  const c10::DispatchKeySet below =
      keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kRecordKey);
  if (keys.has(kShapeKey)) return op.redispatchBoxed(below, &stack);

  const bool factory = !any_tensor_in(arguments, &at::Tensor::defined);
  if (factory) return op.redispatchBoxed(c10::DispatchKeySet(kShapeKey), &stack);

  // A kernel is working on real tensors of its own, such as a number that it wrapped.
  const c10::impl::ExcludeDispatchKeyGuard unrecorded(kRecordKey);
  op.redispatchBoxed(below, &stack);
}

Inferred infer(const Operator& op, c10::DispatchKeySet keys, c10::ArrayRef<c10::IValue> arguments,
               const std::shared_ptr<ExprPool>& pool) {
  const Inference inference(pool,
                            std::ranges::any_of(op.schema().arguments(), &c10::Argument::is_out));
  const auto directly = [&](c10::ArrayRef<c10::IValue> values) {
    return infer_directly(op.handle(), keys, values);
  };
  if (!has_symbols(arguments)) return {directly(arguments)};

  const SizeRule size_rule = any_tensor_in(arguments, is_formatted) ? nullptr : find_size_rule(op);
  try {
    ExprPool::Trial trial(*pool);
    Stack results = size_rule == nullptr
                        ? directly(arguments)
                        : joined_to_autograd(probe(op, arguments, pool, directly,
                                                   size_rule(BoundCall(op.schema(), arguments))),
                                             arguments);
    trial.keep();
    return {std::move(results)};
  } catch (const Refusal& refusal) {
    if (!is_for_lack_of_a_number(refusal)) throw;
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): a true error comes again below.
  } catch (const std::exception& error) {
    if (!wanted_plain_sizes(error)) throw;
  }
  if (const std::optional<Stack> explicit_sizes = without_minus_one(op, arguments))
    return infer(op, keys, *explicit_sizes, pool);
  return {joined_to_autograd(probe(op, arguments, pool, directly), arguments), true};
}

void make_differentiable(const at::Tensor& result) {
  if (!result.is_floating_point() && !result.is_complex()) return;
  const Inference inference(nullptr, /*has_out_arguments=*/false);
  const at::Tensor leaf = make_fake({{}, {}, 0, result.scalar_type(), result.device(), true});
  if (!is_formatted(result)) {
    result.copy_(leaf);
  } else if (const at::Tensor made = leaf.clone(); made.requires_grad()) {
    torch::autograd::impl::set_gradient_edge(result, torch::autograd::impl::gradient_edge(made));
  }
}

void register_shape_rules() {
  static std::once_flag once;
  std::call_once(once, register_once);
}

}  // namespace fxx
