#include "fxx/python/trace/changing.h"

#include <algorithm>

#include "fxx/ir/words.h"
#include "fxx/python/convert/hooks.h"
#include "fxx/python/convert/values.h"
#include "fxx/python/cpython/objects.h"
#include "fxx/python/model/module_tree.h"
#include "fxx/python/objects/attributes.h"
#include "fxx/python/trace/proxy.h"

namespace fxx {
namespace {

/// How far into containers an operation is taken to look.
constexpr int kSearchDepth = 4;

void reach_graph(c10::ArrayRef<ChangingValues::Source*> sources) {
  for (ChangingValues::Source* source : sources) source->reaches_graph = true;
}

bool is_stale(const ChangingValues::Source& source) {
  return source.reaches_graph && source.has_moved && !source.line.is_none();
}

bool is_copyable(py::handle value) {
  PyObject* raw = value.ptr();
  return PyLong_CheckExact(raw) || PyFloat_CheckExact(raw) ||
         (PyUnicode_CheckExact(raw) && PyUnicode_GET_LENGTH(raw) > 0);
}

/// Its own instructions are watched, or what it makes holds the very objects that it is given.
bool is_written_in_python(py::handle callee) {
  return PyFunction_Check(callee.ptr()) ||
         (PyType_Check(callee.ptr()) &&
          !PyType_HasFeature(as_type(callee), Py_TPFLAGS_IMMUTABLETYPE));
}

bool ignores_values(py::handle callee) {
  constexpr Words kNames("isinstance __instancecheck__ callable hasattr getattr len write");
  if (Py_IS_TYPE(callee.ptr(), &PyMethodDescr_Type))
    return kNames.contains(py::handle(PyDescr_NAME(callee.ptr())).cast<std::string_view>());
  return callee.ptr() == reinterpret_cast<PyObject*>(&PyType_Type) ||
         (PyCFunction_Check(callee.ptr()) &&
          kNames.contains(reinterpret_cast<PyCFunctionObject*>(callee.ptr())->m_ml->ml_name));
}

}  // namespace

ChangingValues::Source& ChangingValues::new_source(std::string reason, py::handle key,
                                                   py::handle owner, bool is_instruction) {
  py::object line = hooks().line_of_change(is_instruction);
  return sources_.emplace_back(
      Source{std::move(reason), py::repr(key), std::move(line), borrow(owner)});
}

py::object ChangingValues::add_source(py::handle value, std::string reason, py::handle owner) {
  Sources sources = {&new_source(std::move(reason), py::none(), owner, /*is_instruction=*/false)};
  collect(owner, sources, 0);  // Its seed may change.
  // `shuffle` changes its argument, and `choice` may pick a layer.
  const bool is_picked =
      value.is_none() || PyBool_Check(value.ptr()) || PyCallable_Check(value.ptr()) != 0;
  if (!is_picked) return mark(value, sources);
  reach_graph(sources);
  return borrow(value);
}

bool ChangingValues::is_changing(py::handle value) const {
  Sources sources;
  collect(value, sources, kSearchDepth);
  return !sources.empty();
}

const Bookkeeping* ChangingValues::bookkeeping_at(const Step& step) {
  const auto [entry, is_new] = statements_.try_emplace(&step.instruction());
  std::optional<Bookkeeping>& found = entry->second;
  if (is_new) found = find_bookkeeping(step.code(), step.instruction());
  if (!found) return nullptr;
  if (found->roots.empty()) return &*found;
  // The graph holds submodules, parameters and buffers, whether or not the program reads them.
  const py::handle self = step.frame().slot(0);
  const auto is_member = [&](py::handle name) {
    return static_cast<bool>(registered_member(self, name));
  };
  const bool changes_graph = !self || is_proxy(self) || is_tensor(self) ||
                             (is_module(self) && std::ranges::any_of(found->roots, is_member));
  return changes_graph ? nullptr : &*found;
}

void ChangingValues::decide(const Step& step, const Sources& sources) {
  if (sources.empty()) return;
  const Bookkeeping* statement = bookkeeping_at(step);
  if (statement == nullptr) return reach_graph(sources);
  for (Source* source : sources) {
    for (const py::handle name : statement->changed) source->decides.push_back(borrow(name));
  }
}

void ChangingValues::note_attribute(const Step& step) {
  const py::handle name = step.code().name(step.instruction().arg);
  if (used_attributes_.contains(name)) return;
  const Bookkeeping* statement = bookkeeping_at(step);
  if (statement == nullptr) {
    used_attributes_.add(name);
    return;
  }
  for (const py::handle changed : statement->changed)
    flows_.emplace_back(borrow(name), borrow(changed));
}

void ChangingValues::collect(py::handle value, Sources& sources, int depth) const {
  if (!value) return;
  if (const auto found = marks_.find(value.ptr()); found != marks_.end()) {
    for (Source* source : found->second.second) {
      if (std::ranges::count(sources, source) == 0) sources.push_back(source);
    }
  } else if (depth > 0 && (PyTuple_Check(value.ptr()) || PyList_Check(value.ptr()))) {
    for (const py::handle item : items_of(value)) collect(item, sources, depth - 1);
  } else if (depth > 0 && PyDict_Check(value.ptr())) {
    for (const auto [key, item] : borrow<py::dict>(value)) collect(item, sources, depth - 1);
  } else if (PySlice_Check(value.ptr())) {
    for (const py::handle bound : bounds_of(value)) collect(bound, sources, 0);
  }
}

ChangingValues::Sources ChangingValues::sources_on_stack(const Step& step, int first, int count,
                                                         int depth) const {
  Sources sources;
  for (int i = first; i < first + count; ++i) collect(step.peek(i), sources, depth);
  return sources;
}

py::object ChangingValues::mark(py::handle value, const Sources& sources) {
  py::object marked = !is_copyable(value)            ? borrow(value)
                      : PyUnicode_Check(value.ptr()) ? unshared_text(value)
                                                     : unshared_number(value);
  marks_[marked.ptr()] = {marked, sources};
  return marked;
}

void ChangingValues::mark_result(const Step& step, Stepper& stepper, Sources sources) {
  if (sources.empty()) return;
  stepper.after(step, [this, sources = std::move(sources)](Step& next) {
    const py::handle result = next.peek();
    if (!result || result.is_none() || is_proxy(result)) return;
    // An older object, such as a truth or an item, has been picked by these values.
    if (!is_copyable(result) && Py_REFCNT(result.ptr()) > 1 && !marks_.contains(result.ptr()))
      return decide(next, sources);
    next.put(0, mark(result, sources));
  });
}

void ChangingValues::note_use(py::handle value) {
  if (History* history = history_of(value)) history->is_read = true;
  if (Variable* variable = variable_behind(value)) variable->is_used = true;
  if (marks_.empty()) return;
  Sources sources;
  collect(value, sources, kSearchDepth);
  reach_graph(sources);
}

void ChangingValues::before(Step& step, Stepper& stepper) {
  const Instruction& instruction = step.instruction();
  const bool passes_up =
      instruction.op == Op::Yield || (instruction.op == Op::Return && !instruction.flag);
  if (passes_up && !marks_.empty()) collect(step.peek(), passed_up_, 1);
  if (instruction.touch == Touch::Nothing) return;
  if (instruction.touch == Touch::LoadAttr) note_attribute(step);
  if (!marks_.empty()) propagate(step, stepper);
  if (!histories_.empty()) follow_histories(step);
  follow_iterators(step, stepper);
  follow_variables(step, stepper);
}

void ChangingValues::propagate(Step& step, Stepper& stepper) {
  const Instruction& instruction = step.instruction();
  if (instruction.op == Op::Compare || instruction.op == Op::Contains)
    return decide(step, sources_on_stack(step, 0, 2, kSearchDepth));
  switch (instruction.touch) {
    case Touch::Truth:
    case Touch::Iterate: return decide(step, sources_on_stack(step, 0, 1, 0));
    case Touch::Hash: return decide(step, sources_on_stack(step, 0, instruction.count, 1));
    case Touch::Operands:
    case Touch::InPlace: {
      // Joining lists keeps their items, but `%` looks into its tuple.
      const int depth = PyUnicode_Check(step.peek(instruction.count - 1).ptr()) ? kSearchDepth : 0;
      return mark_result(step, stepper, sources_on_stack(step, 0, instruction.count, depth));
    }
    case Touch::Format:
    case Touch::Join:
      return mark_result(step, stepper, sources_on_stack(step, 0, instruction.count, kSearchDepth));
    case Touch::LoadAttr:
      // A method's result is marked when it is called.
      if (const Sources sources = sources_on_stack(step, 0, 1, 0); !sources.empty()) {
        const py::object attribute =
            py::getattr(step.peek(), step.code().name(instruction.arg), py::none());
        if (PyCallable_Check(attribute.ptr()) == 0) mark_result(step, stepper, sources);
      }
      return;
    case Touch::LoadItem:
    case Touch::LoadSlice: {
      const int count = instruction.touch == Touch::LoadItem ? 1 : 2;
      decide(step, sources_on_stack(step, 0, count, 1));
      return mark_result(step, stepper, sources_on_stack(step, count, 1, 0));
    }
    case Touch::StoreItem:
      // An array copies the value.
      if (PyObject_CheckBuffer(step.peek(1).ptr()) != 0)
        reach_graph(sources_on_stack(step, 0, 3, kSearchDepth));
      return;
    case Touch::Call:
    case Touch::CallSpread: return propagate_call(step, stepper);
    default: return;
  }
}

void ChangingValues::propagate_call(Step& step, Stepper& stepper) {
  const Step::CallOperands call = step.call();
  const py::handle function = call.function;
  Sources sources;
  collect(call.self, sources, 0);
  if (PyCFunction_Check(function.ptr())) collect(PyCFunction_GET_SELF(function.ptr()), sources, 0);
  if (!is_written_in_python(function) && !ignores_values(function)) {
    for (const py::handle value : call.values) collect(value, sources, kSearchDepth);
  }
  static const py::handle length = import_forever("builtins", "len");
  if (function.is(length) && !call.values.empty()) collect(call.values[0], sources, 0);
  mark_result(step, stepper, std::move(sources));
}

void ChangingValues::finish() {
  marks_.clear();
  finish_histories();
  finish_variables();
  const auto is_used = [this](py::handle name) { return used_attributes_.contains(name); };
  for (size_t known = 0; known != used_attributes_.size();) {
    known = used_attributes_.size();
    for (const auto& [read, changed] : flows_) {
      if (is_used(changed)) used_attributes_.add(read);
    }
  }
  for (Source& source : sources_)
    source.reaches_graph |= std::ranges::any_of(source.decides, is_used);
  std::erase_if(sources_, [](const Source& source) { return !source.kept && !is_stale(source); });
}

bool ChangingValues::drop_dead_sources() {
  // One that is dropped may have been the last to hold another's owner.
  for (size_t dropped = 1; dropped > 0;) {
    ska::flat_hash_map<PyObject*, Py_ssize_t> holders;
    for (const Source& source : sources_) ++holders[source.owner.ptr()];
    ska::flat_hash_set<const PyObject*> dead;
    for (const auto& [owner, count] : holders) {
      if (Py_REFCNT(owner) <= count) dead.insert(owner);
    }
    dropped =
        std::erase_if(sources_, [&](const Source& s) { return dead.count(s.owner.ptr()) > 0; });
  }
  return std::ranges::any_of(sources_, is_stale);
}

std::optional<ChangingValues::Source> ChangingValues::lasting_source() {
  // What the program made for itself may be held by a cycle.
  for (const int generation : {0, 2}) {
    if (!drop_dead_sources()) return std::nullopt;
    import_module("gc").attr("collect")(generation);
  }
  if (!drop_dead_sources()) return std::nullopt;
  return *std::ranges::find_if(sources_, is_stale);
}

}  // namespace fxx
