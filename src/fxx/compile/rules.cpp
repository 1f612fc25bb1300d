#include "fxx/compile/rules.h"

#include <ranges>

#include "fxx/compile/numpy.h"
#include "fxx/compile/support.h"
#include "fxx/export/python_values.h"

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
  for (const std::span<const Rule> rules : {python_rules(), torch_rules()}) {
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
                                       if (Engine* engine = Engine::current()) {
                                         const Stepper::Switch off(false);
                                         engine->attempt([&] { engine->access.inspect(item); });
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
bool only_computes(const Engine& engine, const Call& call) {
  const auto is_data = [&](py::handle v) { return is_tensor(v) || is_numpy_data(engine, v); };
  PyObject* callee = call.callee.ptr();
  if (PyFunction_Check(callee)) return false;
  if (PyType_Check(callee)) return true;
  if (call.has_bound_self || !PyCFunction_Check(callee))
    return call[0] && (is_data(call[0]) || engine.heap.find(call[0]) == nullptr);
  return std::ranges::any_of(call.values, is_data) || describe_callee(call).starts_with("torch.");
}

bool applies_to_keywords(char how) { return how == '-' || how == 'r' || how == 'n'; }

void read_argument(Engine& engine, py::object& value, char how) {
  switch (how) {
    case 'l': return engine.access.length(value);
    case 't': return engine.access.truth(value);
    case 'i': return engine.access.iterate(value);
    case 'd': return engine.access.inspect(value);
    case 'n': return engine.access.inspect_but_numbers(value);
    case 'r': return engine.access.reveal(value);
    case 'c': return void(value = inspecting(engine, value));
    case 'f':
    case 'k':
      if (PyCallable_Check(value.ptr()) == 0) return;
      value = make_callback(how == 'k' ? with_inspected_result(diverted(value)) : diverted(value),
                            value);
      return;
    default: return;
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

void read_arguments(Engine& engine, Call& call, std::string_view reads, size_t first) {
  for (size_t i = first; i < call.values.size(); ++i) {
    char how = reads[std::min(i - first, reads.size() - 1)];
    if (i >= call.count()) {
      const std::string_view keyword = text_of(call.keyword_of(i));
      how = applies_to_keywords(reads.back())       ? reads.back()
            : keyword == "key" || keyword == "func" ? 'k'
            : keyword == "iterable"                 ? 'c'
                                                    : 'd';
    }
    read_argument(engine, call.values[i], how);
  }
}

py::object inspecting(Engine& engine, py::handle iterable) {
  static const py::handle keys = interned("keys");
  engine.access.inspect(iterable);
  engine.access.iterate(iterable);
  PyTypeObject* type = Py_TYPE(iterable.ptr());
  const bool is_lazy = PyIter_Check(iterable.ptr()) != 0 ||
                       (engine.heap.kind_of(iterable) == Kind::Instance &&
                        (type->tp_iter != nullptr || PySequence_Check(iterable.ptr()) != 0) &&
                        _PyType_Lookup(type, keys.ptr()) == nullptr);
  static const py::handle inspect =
      make_callback(inspector(), import_forever("_typing", "_idfunc")).release();
  return is_lazy ? as_object(&PyMap_Type)(inspect, iterable) : borrow(iterable);
}

std::string describe_callee(const Call& call) {
  static const py::handle describe = support("describe");
  return py::str(describe(call.callee));
}

py::object pure(Engine& engine, Call& call, const Rule& rule) {
  engine.attempt([&] { read_arguments(engine, call, rule.reads); });
  return engine.run(call);
}

py::object unknown(Engine& engine, Call& call, const Rule& rule) {
  if (engine.heap.phase() != Phase::Opaque || only_computes(engine, call))
    return unknown_computation(engine, call, rule);
  engine.tape.note_irreversible();
  return engine.run(call);
}

py::object unknown_computation(Engine& engine, Call& call, const Rule& /*rule*/) {
  engine.attempt([&] {
    if (engine.heap.phase() == Phase::Program)
      throw Refusal(Reason::UnknownCall, describe_callee(call));
    engine.tape.note_fallible(describe_callee(call));
  });
  return engine.run(call);
}

}  // namespace fxx::compile
