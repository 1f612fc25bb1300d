#include "fxx/python/compile/rules/rules.h"

#include <ranges>

#include "fxx/python/compile/rules/overrides.h"
#include "fxx/python/compile/rules/support.h"
#include "fxx/python/convert/hooks.h"
#include "fxx/python/convert/values.h"

namespace fxx::compile {
namespace {

struct Index {
  std::unordered_map<std::string, const Rule*> exact;
  std::vector<std::pair<std::string, const Rule*>> prefixes;
};

Index make_index() {
  Index index;
  const auto words = [](std::string_view text) {
    return std::views::split(text, ' ') |
           std::views::transform([](auto word) { return std::string(word.begin(), word.end()); });
  };
  for (const std::span<const Rule> rules : {python_rules(), torch_rules(), override_rules()}) {
    for (const Rule& rule : rules) {
      for (const std::string& owner : words(rule.owners)) {
        for (const std::string& name : words(rule.names)) {
          std::string key = c10::str(owner, ' ', name);
          if (key.ends_with('*')) {
            index.prefixes.emplace_back(key.substr(0, key.size() - 1), &rule);
          } else {
            index.exact.emplace(std::move(key), &rule);
          }
        }
      }
    }
  }
  return index;
}

/// Gives its argument back, once the engine has read it.
py::handle inspector() {
  static const py::handle function = py::cpp_function([](py::handle item) {
                                       if (RuleContext* context = RuleContext::current()) {
                                         const Stepper::Switch off(false);
                                         context->attempt([&] { context->access.inspect(item); });
                                       }
                                       return item;
                                     }).release();
  return function;
}

py::object with_inspected_result(const py::object& function) {
  static const py::handle call = py::cpp_function([](py::handle callee, const py::args& arguments) {
                                   return inspector()(call_python(callee, arguments));
                                 }).release();
  return own(PyMethod_New(call.ptr(), function.ptr()));
}

/// Whether a call that has no rule can be made twice, since it changes no outer object and does no
/// I/O. A C function that takes tensors is taken for a kernel.
bool only_computes(const RuleContext& context, const Call& call) {
  const auto is_data = [&](py::handle v) { return is_tensor(v) || is_numpy_data(context, v); };
  PyObject* callee = call.callee.ptr();
  if (PyFunction_Check(callee)) return false;
  if (PyType_Check(callee)) return true;
  if (call.has_bound_self || !PyCFunction_Check(callee))
    return call[0] && (is_data(call[0]) || context.heap.find(call[0]) == nullptr);
  return std::ranges::any_of(call.values, is_data) || describe_callee(call).starts_with("torch.");
}

bool applies_to_keywords(Read how) {
  return how == Read::Stored || how == Read::DeepAndAddresses || how == Read::DeepButNumbers;
}

void read_argument(RuleContext& context, py::object& value, Read how) {
  switch (how) {
    case Read::Length: return context.access.length(value);
    case Read::Truth: return context.access.truth(value);
    case Read::Iterated: return context.access.iterate(value);
    case Read::Deep: return context.access.inspect(value);
    case Read::DeepButNumbers: return context.access.inspect_but_numbers(value);
    case Read::DeepAndAddresses: return context.access.reveal(value);
    case Read::DeepItems: value = inspecting(context, value); return;
    case Read::Called:
    case Read::CalledAsKey:
      if (PyCallable_Check(value.ptr()) == 0) return;
      value = make_callback(
          how == Read::CalledAsKey ? with_inspected_result(diverted(value)) : diverted(value),
          value);
      return;
    case Read::Stored: return;
  }
}

}  // namespace

const Rule* find_rule(std::string_view owner, std::string_view name, bool wildcards) {
  static const Index index = make_index();
  const std::string key = std::string(owner).append(" ").append(name);
  if (const auto found = index.exact.find(key); found != index.exact.end()) return found->second;
  for (const auto& [prefix, rule] : index.prefixes) {
    if (wildcards && key.starts_with(prefix)) return rule;
  }
  return nullptr;
}

void read_arguments(RuleContext& context, Call& call, Reads reads, size_t first) {
  for (size_t i = first; i < call.values.size(); ++i) {
    Read how = reads[i - first];
    if (i >= call.count()) {
      const std::string_view keyword = text_of(call.keyword_of(i));
      how = applies_to_keywords(reads.last())       ? reads.last()
            : keyword == "key" || keyword == "func" ? Read::CalledAsKey
            : keyword == "iterable"                 ? Read::DeepItems
                                                    : Read::Deep;
    }
    read_argument(context, call.values[i], how);
  }
}

py::object inspecting(RuleContext& context, py::handle iterable) {
  static const py::handle keys = interned("keys");
  context.access.inspect(iterable);
  context.access.iterate(iterable);
  PyTypeObject* type = Py_TYPE(iterable.ptr());
  const bool is_lazy = PyIter_Check(iterable.ptr()) != 0 ||
                       (context.heap.kind_of(iterable) == Kind::Instance &&
                        (type->tp_iter != nullptr || PySequence_Check(iterable.ptr()) != 0) &&
                        _PyType_Lookup(type, keys.ptr()) == nullptr);
  static const py::handle inspect =
      make_callback(inspector(), import_forever("_typing", "_idfunc")).release();
  return is_lazy ? as_object(&PyMap_Type)(inspect, iterable) : borrow(iterable);
}

bool holds_tracked(const RuleContext& context, py::handle data) {
  if (!PyList_Check(data.ptr()) && !PyTuple_Check(data.ptr())) return context.numbers.find(data);
  const Nesting nesting;
  return std::ranges::any_of(items_of(data),
                             [&](py::handle i) { return holds_tracked(context, i); });
}

std::string describe_callee(const Call& call) {
  return py::str(hooks().describe_callee(call.callee));
}

py::object pure(RuleContext& context, Call& call, const Rule& rule) {
  context.attempt([&] { read_arguments(context, call, rule.reads); });
  return context.run(call);
}

py::object unknown(RuleContext& context, Call& call, const Rule& rule) {
  if (context.heap.phase() != Phase::Opaque || only_computes(context, call))
    return unknown_computation(context, call, rule);
  context.recorder.note_irreversible();
  return context.run(call);
}

py::object unknown_computation(RuleContext& context, Call& call, const Rule& /*rule*/) {
  context.attempt([&] {
    if (context.heap.phase() == Phase::Program)
      throw Refusal(Reason::UnknownCall, describe_callee(call));
    context.recorder.note_may_fail(describe_callee(call));
  });
  return context.run(call);
}

}  // namespace fxx::compile
