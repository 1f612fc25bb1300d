#include "fxx/passes/retrace.h"

#include <c10/util/ScopeExit.h>

#include "fxx/ir/refusal.h"
#include "fxx/passes/effects.h"
#include "fxx/passes/elimination.h"
#include "fxx/record/program.h"
#include "fxx/shape/fake_tensor.h"
#include "fxx/shape/infer.h"
#include "fxx/shape/symbolic.h"
#include "fxx/shape/tensors.h"

namespace fxx {

Retracer::Retracer(const Program& source, Host& language)
    : source_(source),
      language_(language),
      made_(source.graph->id_limit()),
      is_boundary_(source.graph->id_limit()),
      dimensions_(source.dimensions) {
  for (Program::Dimension& dimension : dimensions_) {
    const Expr* old = original_expr_of(dimension.symbol);
    const Range range = range_of(dimension);
    const Expr* symbol =
        recorder_.pool()->symbol(NumberKind::Int, range, old->example, old->symbol);
    dimension.symbol = Symbolic::scalar(recorder_.pool(), symbol).toSymInt();
    symbols_.emplace(old, dimension.symbol);
  }
  for (const Program::SubmoduleCall& call : source.calls) {
    for (const Arguments* values : {&call.inputs, &call.outputs}) {
      for (const Argument& value : *values)
        value.for_each_node([&](const Node* node) { is_boundary_[node->id()] = true; });
    }
  }
}

std::optional<c10::Scalar> Retracer::symbolic_number(const at::Tensor& wrapped) {
  return language_.symbolic_number(wrapped);
}

c10::IValue Retracer::unwrap_number(const c10::IValue& number) {
  return language_.unwrap_number(number);
}

Node* Retracer::lift_constant(const at::Tensor& real, bool /*literal*/, const AddInput& add) {
  std::string path = "lifted_tensor_" + std::to_string(source_.inputs.size() + constants_.size());
  while (std::ranges::count(source_.inputs, path, &Program::Input::path) > 0) path += '_';
  Node* placeholder = add("c_" + path);
  new_state_.push_back({InputKind::Constant, path, false, placeholder});
  constants_.push_back(real);
  return placeholder;
}

size_t Retracer::lost_freedom() const {
  size_t lost = 0;
  for (const Program::Dimension& dimension : dimensions_) {
    const Expr* now = expr_of(dimension.symbol);
    lost += now == nullptr ? 2 : now->range.low > 1 ? 1 : 0;
  }
  return lost;
}

c10::SymInt Retracer::renewed(const c10::SymInt& number) {
  const Expr* expr = original_expr_of(number);
  if (expr == nullptr) return number;
  const auto value_of = [&](const Expr* symbol) {
    const auto found = symbols_.find(symbol);
    return found != symbols_.end() ? found->second : symbol->typical;  // It is in a stride.
  };
  return expr->value(value_of, evaluate_symbolic).toSymInt();
}

c10::IValue Retracer::fake_for(const Program::Input& input) {
  const Value& value = input.placeholder->value;
  if (input.fixed)
    return input.fixed->constant() != nullptr ? *input.fixed->constant() : c10::IValue();
  if (value.tensor() == nullptr) return renewed(value.number()->toSymInt());
  TensorSpec spec = *value.tensor();
  for (Sizes* numbers : {&spec.sizes, &spec.strides}) {
    for (c10::SymInt& number : *numbers) number = renewed(number);
  }
  spec.storage_offset = renewed(spec.storage_offset);
  // It is no leaf, so that the graph may write to it whatever the grad mode.
  const bool requires_grad = std::exchange(spec.requires_grad, false);
  const at::Tensor fake = make_fake(spec);
  if (requires_grad) make_differentiable(fake);
  return fake;
}

void Retracer::step(Interpreter& interpreter, const Node& node) {
  origin_ = node.origin;
  // Several old nodes may hold one fake, and each reader must get the new node for its own.
  for (const Use& use : node.inputs()) {
    const auto& [value, argument, last] = made_[use.value->id()];
    Node* holder = argument.node();
    if (value.isTensor() && holder != nullptr && recorder_.node_of(value.toTensor()) != holder)
      recorder_.bindings().bind(value.toTensor(), holder);
  }
  if (node.opcode() == Opcode::Output) return;
  interpreter.run(node);
  Made& made = made_[node.id()];
  made.value = interpreter[node];
  if (made.value.isTensor() || (made.value.isScalar() && is_boundary_[node.id()]))
    made.argument = recorder_.argument(made.value);
  made.last = graph_->last();
}

Retraced Retracer::run(Interpreter& interpreter, Finish finish) {
  const auto restore_modes = c10::make_scope_exit([modes = ModeStates()] { modes.restore(); });
  const RefusalLog located([this] { return origin_; });
  c10::GradMode::set_enabled(true);
  recorder_.modes().start_over();
  for (const Program::Input& input : source_.inputs) {
    const Node& old = *input.placeholder;
    const c10::IValue fake = interpreter[old] = fake_for(input);
    made_[old.id()] = {fake,
                       recorder_.pass_in(old.name().str(), fake, input.kind != InputKind::User)};
    made_[old.id()].last = made_[old.id()].argument.node();
  }
  for (const Node& node : source_.graph->nodes()) {
    if (node.opcode() != Opcode::Placeholder) step(interpreter, node);
  }
  Stack results = elements_of(interpreter.operands(*source_.graph->last()).front()).vec();
  std::vector<Program::Update> updates = source_.updates;
  if (finish) finish(results, updates);
  recorder_.finish(results);
  recorder_.suspend();
  return assemble(std::move(updates));
}

Retraced Retracer::assemble(std::vector<Program::Update> updates) {
  EffectAnalysis effects;
  eliminate_dead_code(*graph_, [&](Node& node) {
    const std::optional<Builtin> builtin = builtin_of(node);
    return !node.is_call() || (builtin ? is_control_flow(*builtin) : !effects.of(node).is_pure());
  });
  const auto value = [&](const Node& old) {
    const Argument& argument = made_[old.id()].argument;
    return argument.node() != nullptr && argument.node()->erased() ? Argument() : argument;
  };
  const auto position = [&](const Node& old) {
    const Node* last = made_[old.id()].last;
    return last != nullptr && last->erased() ? last->previous() : last;
  };
  Program program = source_.moved_to(graph_, value, position);
  program.updates = std::move(updates);
  program.dimensions = dimensions_;
  program.sensitivity.include(recorder_.sensitivity());

  const size_t state = source_.state_count();
  program.inputs.insert(program.inputs.begin() + static_cast<ptrdiff_t>(state), new_state_.begin(),
                        new_state_.end());
  for (Program::Update& update : program.updates) {
    if (update.input >= state) update.input += new_state_.size();
  }
  return {std::move(program), constants_};
}

Retraced retrace(const Program& program, Host& language) {
  Interpreter interpreter;
  return Retracer(program, language).run(interpreter);
}

Retraced infer_shapes(const Program& program, const Stack& inputs, Host& language) {
  std::vector<Argument> copies;
  const auto copy_of = [&](const Node& node) { return copies[node.id()]; };
  Program concrete = program.moved_to(copy_graph(*program.graph, copies), copy_of,
                                      [&](const Node& node) { return copy_of(node).node(); });
  concrete.dimensions.clear();
  for (size_t i = 0; i < concrete.inputs.size(); ++i) {
    if (inputs.at(i).isTensor()) {
      copy_of(*program.inputs[i].placeholder).node()->value =
          Value(TensorSpec::of(inputs[i].toTensor()));
    } else {
      concrete.inputs[i].fixed = inputs[i];
    }
  }
  return retrace(concrete, language);
}

}  // namespace fxx
