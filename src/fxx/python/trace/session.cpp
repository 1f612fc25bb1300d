#include "fxx/python/trace/session.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/util/ScopeExit.h>

#include "fxx/passes/effects.h"
#include "fxx/python/objects/arguments.h"
#include "fxx/python/objects/attributes.h"
#include "fxx/python/trace/builder.h"
#include "fxx/python/trace/proxy.h"

namespace fxx {
namespace {

thread_local TraceSession* current = nullptr;

bool is_bare_leaf(py::handle module) {
  static const py::handle children = interned("_modules");
  const py::handle table = own_attribute(module, children);
  return table && py::len(table) == 0 && defaults::is_leaf_module(module);
}

}  // namespace

TraceSession::TraceSession(py::handle tracer, py::handle root, py::handle policy,
                           ChangingValues& changing)
    : tracer_(tracer),
      root_(borrow(root)),
      policy_(borrow(policy)),
      always_(policy.attr("always")),
      with_proxies_(policy.attr("with_proxies")),
      on_return_(policy.attr("on_return")),
      generators_(policy.attr("generators")),
      changing_(changing),
      outer_(current),
      tree_(root),
      snapshot_(root, policy.attr("runs_leaves").cast<bool>() ? nullptr : is_bare_leaf),
      modes_([this](const Operator& op, const Arguments& args) {
        return append_mode_change(op, args);
      }) {
  for (const auto& [path, module] : tree_.modules) {
    paths_.emplace(module.ptr(), &path);
    slots_.speed_up(module);
  }
  for (const ModuleTree::Tensor& tensor : tree_.tensors)
    paths_.emplace(tensor.object.ptr(), &tensor.path);
  current = this;
}

TraceSession::~TraceSession() {
  current = outer_;
  initial_modes_.restore();
}

TraceSession* TraceSession::of(py::handle tracer) {
  return current != nullptr && current->tracer_.is(tracer) ? current : nullptr;
}

py::object TraceSession::run(py::handle function, const py::tuple& args, py::handle mode) {
  // Unlike a `with` block, this survives an interrupt in the Python that pushes and pops modes.
  using Modes = at::impl::PythonTorchFunctionTLS;
  const auto restore =
      c10::make_scope_exit([outer = Modes::get_state()] { Modes::set_state(outer); });
  mode.attr("__enter__")();
  Stepper stepper(*this);
  stepper_ = &stepper;
  const auto done = c10::make_scope_exit([this] { stepper_ = nullptr; });
  return call_python(function, args);
}

py::object TraceSession::path_of(py::handle member) const {
  const auto found = paths_.find(member.ptr());
  return found != paths_.end() ? py::str(*found->second) : py::object();
}

int TraceSession::reads(py::handle module, py::handle name) const {
  const auto found = reads_.find({module.ptr(), name.ptr()});
  return found != reads_.end() ? found->second : 0;
}

TraceSession::InModule::InModule(TraceSession& session, py::handle module, std::string path)
    : session_(session) {
  const int earlier_calls = session.call_counts_[path]++;
  session.module_call_ = std::make_shared<ModuleCall>(
      ModuleCall{session.module_call_,
                 std::move(path),
                 {},
                 earlier_calls,
                 std::make_shared<py::object>(borrow(py::type::handle_of(module)))});
}

void TraceSession::note_augmented(py::handle result, py::handle function, py::handle in_place) {
  if (is_proxy(result)) augmented_.push_back({node_of(result), function, in_place});
}

/// `a += b` is recorded as `a + b`, as torch.fx records it, unless the difference could show.
void TraceSession::settle_augmented() {
  GraphObject& graph = GraphObject::of(tracer_.attr("graph"));
  std::erase_if(augmented_, [&](const Augmented& entry) {
    const NodeObject& held = NodeObject::of(entry.node);
    return &held.owner() != &graph || held.node->erased() ||
           !to_python(held.node->target()).is(entry.function);
  });
  const auto retarget = [&](const Augmented& entry, py::handle function) {
    graph.graph.retarget(*NodeObject::of(entry.node).node, Opcode::CallFunction,
                         graph.target_for(function));
  };
  for (const Augmented& entry : augmented_) retarget(entry, entry.in_place);
  EffectAnalysis effects = effects_in(root_);
  for (const Augmented& entry : augmented_) {
    const Node& node = *NodeObject::of(entry.node).node;
    if (is_write_observable(graph.graph, node, effects)) continue;
    retarget(entry, entry.function);
    graph.meta(node)["augmented"] = entry.function;
  }
}

void TraceSession::sync_modes() {
  if (!changing_mode_) modes_.sync();
}

Node* TraceSession::append_mode_change(const Operator& op, const Arguments& args) {
  changing_mode_ = true;
  const auto done = c10::make_scope_exit([this] { changing_mode_ = false; });
  const py::object target = to_python(Target(&op));
  const py::str name(op.node_name().str());
  const py::tuple values = to_python(args, GraphObject::of(tracer_.attr("graph")));
  return NodeObject::of(create_node(tracer_, {Opcode::CallFunction, target, values, {}, name}))
      .node;
}

std::optional<Check> TraceSession::check_ahead() const {
  if (stepper_ == nullptr || stepper_->position().code == nullptr) return std::nullopt;
  return find_check(*stepper_->position().code, *stepper_->position().instruction);
}

void TraceSession::excuse_until(int join, py::object excuse) {
  excuses_.push_back({stepper_->position().frame, join, std::move(excuse)});
}

py::list TraceSession::excuses() const {
  py::list conditions;
  for (const Excuse& excuse : excuses_) conditions.append(excuse.condition);
  return conditions;
}

}  // namespace fxx
