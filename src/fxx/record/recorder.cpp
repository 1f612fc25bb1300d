#include "fxx/record/recorder.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DefaultDtype.h>

#include <algorithm>
#include <array>

#include "fxx/ir/refusal.h"
#include "fxx/record/call_arguments.h"
#include "fxx/shape/fake_tensor.h"
#include "fxx/shape/infer.h"
#include "fxx/shape/symbolic.h"
#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

/// The operators that are not simply recorded.
enum class Special : uint8_t { None, Literal, Number, Truth, ModeChange, Seed, Unrecorded };

Special classify(const Operator& op) {
  static const auto kSpecial = [] {
    using enum Special;
    constexpr auto kNames = std::to_array<std::pair<std::string_view, Special>>({
        {"aten::lift_fresh", Literal},
        {"aten::item", Number},
        {"aten::_local_scalar_dense", Number},
        {"aten::is_nonzero", Truth},
        {"aten::equal", Truth},
        {"aten::allclose", Truth},
        {"fxx::enter_grad_mode", ModeChange},
        {"fxx::exit_grad_mode", ModeChange},
        {"fxx::enter_autocast", ModeChange},
        {"fxx::exit_autocast", ModeChange},
        {"fxx::manual_seed", Seed},
        {"fxx::set_rng_state", Seed},
    });
    ska::flat_hash_map<const Operator*, Special> table;
    for (const auto& [name, special] : kNames) table.emplace(&Operator::named(name), special);
    return table;
  }();
  if (const auto found = kSpecial.find(&op); found != kSpecial.end()) return found->second;
  return op.path().starts_with("profiler.") ? Special::Unrecorded : Special::None;
}

Stack call_unrecorded(const Operator& op, Stack stack) {
  const c10::impl::ExcludeDispatchKeyGuard unrecorded(kRecordKey);
  op.handle().callBoxed(stack);
  return stack;
}

bool is_wrapped_number(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

/// Whether a call only asked about sizes or dtypes, as `result_type` does.
bool is_query(const Operator& op, const Stack& results) {
  return !results.empty() && op.path().starts_with("aten.") && !op.schema().is_mutable() &&
         std::ranges::none_of(results, [](const c10::IValue& result) {
           return result.isTensor() || is_tensor_list(result) || is_symbolic(result);
         });
}

bool sets_memory_format(const Operator& op, const Stack& arguments) {
  const std::optional<int> index = op.schema().argumentIndexWithName("memory_format");
  return index && !arguments[*index].isNone();
}

/// Like `example` in all that autograd can tell, too.
at::Tensor make_twin(const at::Tensor& example) {
  if (!is_plain(example)) {
    refuse(Reason::UnsupportedTensor, "a sparse, nested, quantized or subclassed tensor");
  }
  at::Tensor twin = fake_like(example);
  if (!example.is_leaf()) {
    const c10::AutoGradMode grad_mode(true);
    make_differentiable(twin.set_requires_grad(false));
  } else if (const at::Tensor& grad = example.grad(); grad.defined() && is_plain(grad)) {
    twin.mutable_grad() = fake_like(grad);
  }
  return twin;
}

}  // namespace

void Host::refuse_foreign_tensor() { refuse(Reason::UnknownOrigin); }

Recorder::Recorder(Graph& graph, Host& host)
    : graph_(graph),
      host_(host),

      default_dtype_(c10::get_default_dtype_as_scalartype()),
      pool_(std::make_shared<ExprPool>()),
      numbers_(pool_,
               [this](Target f, Arguments args) { return append(std::move(f), std::move(args)); }),
      modes_([this](const Operator& op, Arguments args) {
        origin_ = host_.origin();
        return append(&op, std::move(args));
      }) {
  resume();
}

Recorder::~Recorder() {
  if (is_listening()) suspend();
}

void Recorder::suspend() {
  stop_listening();
  clear_autocast_cache();
}

void Recorder::resume() { listen(); }

Recorder* Recorder::listening() {
  Listener* listener = Inference::current() == nullptr ? Listener::current() : nullptr;
  const bool records = listener != nullptr && typeid(*listener) == typeid(Recorder);
  return records ? static_cast<Recorder*>(listener) : nullptr;
}

void Recorder::on_call(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, Stack& stack) {
  const size_t count = handle.schema().arguments().size();
  Stack results = record(Operator::of(handle), keys, torch::jit::pop(stack, count));
  std::ranges::move(results, std::back_inserter(stack));
}

Stack Recorder::record(const Operator& op, c10::DispatchKeySet keys, Stack arguments) {
  const Special special = classify(op);
  if (special == Special::Unrecorded) return call_unrecorded(op, std::move(arguments));
  catch_up();
  if (special == Special::ModeChange) return record_mode_change(op, std::move(arguments));
  if (special == Special::Literal && !is_fake(arguments[0].toTensor())) {
    return record_literal(arguments[0].toTensor());
  }
  if (special == Special::Seed) {
    // Seeding is left to the graph: a recording must not disturb the generator.
    std::erase(unseeded_, arguments[0].toGenerator());
    append_operator(op, arguments);
    return {};
  }
  return record_operator(op, keys, std::move(arguments));
}

/// Swaps real tensors for fakes, and says whether a wrapped number is symbolic.
bool Recorder::prepare_arguments(const Operator& op, Stack& arguments) {
  for (c10::IValue& value : arguments) {
    if (is_symbolic(value)) value = host_.unwrap_number(value);
    if (value.isGenerator() && std::ranges::count(unseeded_, value.toGenerator()) > 0)
      refuse(Reason::FreshGenerator);
  }
  bool has_real = false;
  bool has_symbolic = false;
  for_each_tensor(arguments, [&](const at::Tensor& tensor) {
    if (is_fake(tensor)) return;
    has_real = has_real || !is_wrapped_number(tensor);
    has_symbolic = has_symbolic || (is_wrapped_number(tensor) && host_.symbolic_number(tensor));
  });
  if (has_real) {
    if (op.handle().hasTag(at::Tag::inplace_view) && !is_fake(arguments[0].toTensor())) {
      refuse(Reason::ReshapedOuterTensor, op.path());
    }
    const auto faked = [&](const at::Tensor& t) { return is_wrapped_number(t) ? t : stand_in(t); };
    for (c10::IValue& value : arguments) value = map_tensors(value, faked);
  }

  return has_symbolic;
}

Stack Recorder::record_operator(const Operator& op, c10::DispatchKeySet keys, Stack arguments) {
  const bool has_symbolic = prepare_arguments(op, arguments);
  if (const Special special = classify(op);
      special == Special::Number || special == Special::Truth) {
    if (literals_.all_known(arguments)) return literals_.evaluate(op, arguments);
    if (special == Special::Truth) refuse(Reason::BranchOnData);
  }

  // Unknown tensors are refused before any kernel sees them.
  CallArguments call =
      spell_call(op.schema(), arguments, [this](const c10::IValue& v) { return argument(v); });
  Stack results = memo_.results(op, keys, arguments,
                                [&] { return infer(op.handle(), keys, arguments, pool_); });
  if (is_query(op, results)) {
    sensitivity_.autocast = true;
    return results;
  }
  for (c10::IValue& result : results) {
    // It is real if all the operands were numbers.
    if (result.isTensor() && result.toTensor().defined() && !is_fake(result.toTensor())) {
      result = fake_like(result.toTensor());
    }
  }

  Node* node = append(&op, std::move(call.args), std::move(call.kwargs));
  if (results.size() == 1) bind(node, results[0]);
  if (results.size() > 1) bind(node, c10::ivalue::Tuple::create(results));

  if (has_symbolic) {
    for_each_tensor(results, [&](const at::Tensor& result) { literals_.forget(result); });
  } else {
    literals_.observe(op, arguments, results);
  }
  note_sensitivity(op, arguments, results);
  return results;
}

/// `torch.tensor(...)` makes a new tensor each time, so the graph must not hand out its own.
Stack Recorder::record_literal(const at::Tensor& real) {
  static const Operator& copy = Operator::named("aten::lift_fresh_copy");
  // Borrowed memory, such as a NumPy array's, may change before the graph runs.
  const at::Tensor kept =
      real.storage().resizable() ? real : call_unrecorded(copy, {real}).front().toTensor();
  Node* node = append(&copy, {lift(kept, /*literal=*/true)});
  const Stack results = {fake_like(kept)};
  bind(node, results[0]);
  literals_.observe(copy, {kept}, results);
  return results;
}

/// These come from a graph that runs as part of the program.
Stack Recorder::record_mode_change(const Operator& op, Stack arguments) {
  const Mode mode =
      arguments[0].isString() ? Mode::autocast(arguments[0].toStringRef()) : Mode::grad();
  Stack results = call_unrecorded(op, std::move(arguments));
  if (results.empty()) {
    modes_.exited(this);
  } else {
    modes_.entered(this, mode);
  }
  return results;
}

void Recorder::record_call(Target target, const Stack& arguments, const c10::IValue& result) {
  catch_up();
  Arguments args;
  for (const c10::IValue& value : arguments) args.push_back(argument(value));
  bind(append(std::move(target), std::move(args)), result);
  // The callee may have looked at anything, and may write to any of its arguments.
  for_each_tensor(arguments, [&](const at::Tensor& tensor) {
    literals_.forget(tensor);
    sensitivity_.strides |= uncopied_.contains(tensor.storage().unsafeGetStorageImpl());
  });
}

bool Recorder::assume(const c10::SymBool& condition) {
  catch_up();
  const bool possible = expect(condition);
  numbers_.check_assumptions();
  return possible;
}

void Recorder::touch(const Stack& values) {
  for_each_tensor(values, [this](const at::Tensor& tensor) { tensor_argument(tensor); });
}

Node* Recorder::finish(const Stack& results) {
  catch_up();
  Arguments outputs;
  for (const c10::IValue& value : results) outputs.push_back(argument(value));
  return graph_.output(std::move(outputs));
}

void Recorder::catch_up() {
  if (c10::get_default_dtype_as_scalartype() != default_dtype_) {
    refuse(Reason::GlobalState, "the default dtype");
  }
  if (has_symbols()) numbers_.check_assumptions();  // They arose at the previous origin.
  modes_.sync();
  origin_ = host_.origin();
}

Node* Recorder::append_operator(const Operator& op, const Stack& arguments) {
  CallArguments call =
      spell_call(op.schema(), arguments, [this](const c10::IValue& v) { return argument(v); });
  return append(&op, std::move(call.args), std::move(call.kwargs));
}

Node* Recorder::append(Target target, Arguments args, Keywords kwargs) {
  Node* node = graph_.call(std::move(target), std::move(args), std::move(kwargs));
  node->origin = origin_;
  return node;
}

/// When a conversion returns its input, the program's two names mean one tensor, and so does the
/// graph. With other strides or under autocast they would be two.
void Recorder::note_sensitivity(const Operator& op, const Stack& arguments, const Stack& results) {
  if (!uncopied_.empty()) {
    for_each_written(op.schema(), arguments, [&](const at::Tensor& tensor) {
      sensitivity_.strides |= uncopied_.contains(tensor.storage().unsafeGetStorageImpl());
    });
  }
  if (results.size() != 1 || arguments.empty() || !results[0].isTensor() ||
      !results[0].isSameIdentity(arguments[0]) || op.schema().is_mutable()) {
    return;
  }
  sensitivity_.autocast |= op.path().starts_with("aten.to.") || op.path() == "aten.type_as.default";
  if (sets_memory_format(op, arguments)) {
    const c10::Storage& storage = results[0].toTensor().storage();
    uncopied_.emplace(storage.unsafeGetStorageImpl(), storage.getWeakStorageImpl());
  }
}

Node* Recorder::add_state(std::string_view name, const at::Tensor& real) {
  const at::Tensor fake = stand_in(real);
  last_lifted_ = graph_.placeholder(name, last_lifted_);
  last_lifted_->value = Value(TensorSpec::of(fake));
  if (node_of(fake) == nullptr) bind_tensor(fake, last_lifted_);  // Tied weights use the first.
  return last_lifted_;
}

at::Tensor Recorder::add_input(std::string_view name, const at::Tensor& example) {
  at::Tensor fake = make_twin(example);
  bind(graph_.placeholder(name), fake);
  return fake;
}

void Recorder::pass_in(const at::Tensor& fake) { bind(graph_.placeholder("argument"), fake); }

at::Tensor Recorder::stand_in(const at::Tensor& real) {
  if (is_fake(real)) return real;
  auto found = twins_.find(real.unsafeGetTensorImpl());
  if (found == twins_.end()) {
    const Twin twin{real, make_twin(real)};
    twins_.emplace(twin.fake.unsafeGetTensorImpl(), twin);
    found = twins_.emplace(real.unsafeGetTensorImpl(), twin).first;
  }
  return found->second.fake;
}

Node* Recorder::lift(const at::Tensor& real, bool literal) {
  last_lifted_ = host_.lift_constant(real, literal, [this](std::string_view name) {
    return graph_.placeholder(name, last_lifted_);
  });
  last_lifted_->value = Value(TensorSpec::of(real));
  return last_lifted_;
}

Node* Recorder::node_of(const at::Tensor& fake) const {
  const auto found = bindings_.find(fake.unsafeGetTensorImpl());
  return found != bindings_.end() ? found->second.node : nullptr;
}

std::optional<at::Tensor> Recorder::literal_value(const at::Tensor& tensor) {
  static const Operator& clone = Operator::named("aten::clone");
  if (!is_fake(tensor) || !literals_.all_known({tensor})) return std::nullopt;
  return literals_.evaluate(clone, {tensor, c10::IValue()}).front().toTensor();
}

Argument Recorder::argument(const c10::IValue& value) {
  if (value.isTensor()) return tensor_argument(value.toTensor());
  if (is_symbolic(value)) return numbers_.argument(value.toScalar());
  if (!value.isList() && !value.isTuple()) return value;
  Sequence sequence{value.isList() ? Sequence::Kind::List : Sequence::Kind::Tuple, {}};
  const auto items =
      value.isList() ? value.toListRef() : value.toTupleRef().elements().asArrayRef();
  sequence.items.reserve(items.size());
  for (const c10::IValue& item : items) sequence.items.push_back(argument(item));
  return sequence;
}

Argument Recorder::tensor_argument(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  if (is_wrapped_number(tensor) && !is_fake(tensor)) {
    if (const std::optional<c10::Scalar> number = host_.symbolic_number(tensor)) {
      return argument(*number);
    }
    const c10::impl::ExcludeDispatchKeyGuard unrecorded(kRecordKey);
    return c10::IValue(tensor.item());
  }
  const at::Tensor fake = stand_in(tensor);
  if (Node* node = node_of(fake)) return node;
  const auto twin = twins_.find(fake.unsafeGetTensorImpl());
  if (twin == twins_.end()) host_.refuse_foreign_tensor();
  Node* placeholder = lift(at::Tensor(twin->second.real), /*literal=*/false);
  bind_tensor(fake, placeholder);
  return placeholder;
}

void Recorder::bind(Node* node, const c10::IValue& result) {
  if (result.isTensor()) {
    const at::Tensor& fake = result.toTensor();
    if (!fake.defined()) return;
    node->value = Value(TensorSpec::of(fake));
    bind_tensor(fake, node);
    if (has_symbolic_shape(fake)) numbers_.bind_sizes(fake.sym_sizes(), node);
  } else if (result.isScalar()) {
    node->value = Value(result.toScalar());
    if (is_symbolic(result)) numbers_.bind(result.toScalar(), node);
  } else if (result.isList() || result.isTuple()) {
    std::vector<Value> values;
    for (const c10::IValue& item :
         result.isList() ? result.toListRef() : result.toTupleRef().elements().asArrayRef()) {
      Node* element = append(Builtin::GetItem, {node, c10::IValue(std::ssize(values))});
      bind(element, item);
      values.push_back(element->value);
    }
    node->value = Value(std::move(values));
  }
}

void Recorder::bind_tensor(const at::Tensor& fake, Node* node) {
  Binding binding{decltype(Binding::pin)(fake.getIntrusivePtr()), node};
  bindings_.insert_or_assign(fake.unsafeGetTensorImpl(), std::move(binding));
}

}  // namespace fxx
