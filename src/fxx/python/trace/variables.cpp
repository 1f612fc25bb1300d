// Finds the variables among changing values: those that the program reads and then replaces, such
// as a counter or the hidden state of a recurrent layer.
#include <structmember.h>

#include "fxx/python/convert/values.h"
#include "fxx/python/trace/changing.h"
#include "fxx/python/trace/proxy.h"

namespace fxx {
namespace {

bool is_number(py::handle value) {
  return value && (PyLong_CheckExact(value.ptr()) || PyFloat_CheckExact(value.ptr()));
}

bool is_flag_or_text(py::handle value) {
  return PyBool_Check(value.ptr()) || PyUnicode_CheckExact(value.ptr());
}

bool may_be_state(py::handle value) {
  return value.is_none() || is_number(value) || is_flag_or_text(value) ||
         PyTuple_Check(value.ptr()) || PyDict_CheckExact(value.ptr()) ||
         PyList_CheckExact(value.ptr()) || is_proxy(value) || is_tensor(value);
}

bool is_plain_key(py::handle key) {
  return PyUnicode_CheckExact(key.ptr()) || PyLong_CheckExact(key.ptr());
}

bool is_same_value(py::handle a, py::handle b) {
  return a.is(b) || (is_number(a) && is_number(b) && a.equal(b)) ||
         (is_flag_or_text(a) && is_flag_or_text(b) && a.equal(b));
}

py::handle stored_attribute(py::handle object, py::handle name) {
  if (PyCell_Check(object.ptr())) return PyCell_GET(object.ptr());
  if (const py::handle own = own_attribute(object, name)) return own;
  static const py::handle thread_local_type = import_forever("threading", "local");
  if (is_instance(object, thread_local_type)) {
    const py::object attributes = object.attr("__dict__");
    if (PyObject* value = PyDict_GetItem(attributes.ptr(), name.ptr())) return value;
  }
  PyObject* in_class = _PyType_Lookup(Py_TYPE(object.ptr()), name.ptr());
  if (in_class == nullptr || !Py_IS_TYPE(in_class, &PyMemberDescr_Type)) return in_class;
  const PyMemberDef& slot = *reinterpret_cast<PyMemberDescrObject*>(in_class)->d_member;
  if (slot.type != T_OBJECT_EX || !PyObject_TypeCheck(object.ptr(), PyDescr_TYPE(in_class)))
    return {};
  return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object.ptr()) + slot.offset);
}

py::handle stored_item(py::handle container, py::handle key) {
  if (PyDict_Check(container.ptr())) return PyDict_GetItem(container.ptr(), key.ptr());
  if (!PyList_Check(container.ptr()) || !is_number(key)) return {};
  return list_entry(container, PyNumber_AsSsize_t(key.ptr(), nullptr));
}

py::handle stored_value(py::handle owner, py::handle key, bool is_item) {
  return is_item ? stored_item(owner, key) : stored_attribute(owner, key);
}

/// The class whose attribute an object shows as its own, or null.
py::handle defining_class(py::handle object, py::handle name) {
  if (own_attribute(object, name)) return {};
  for (const py::handle type : items_of(Py_TYPE(object.ptr())->tp_mro)) {
    if (own_attribute(type, name)) return type;
  }
  return {};
}

/// Whether an earlier instruction belongs to the same statement.
bool is_in_statement(const Step& step, const Instruction* earlier) {
  const Instruction* at = &step.instruction();
  while (at != earlier && at->depth > 0 && at->offset > 0) {
    at = &step.code().at(at->offset - 2);
    if (at->op == Op::StoreOther || at->op == Op::StoreAttr || at->op == Op::Drop) return false;
  }
  return at == earlier;
}

py::handle dict_method(const char* name) {
  return py::object(import_forever("builtins", "dict").attr(name)).release();
}

py::handle variable_name(const Step& step) {
  const auto* code = as_code(step.frame().code);
  return items_of(code->co_localsplusnames)[step.instruction().arg];
}

}  // namespace

void ChangingValues::follow_variables(Step& step, Stepper& stepper) {
  static const py::handle zero = py::int_(0).release();
  const Instruction& instruction = step.instruction();
  const auto attribute = [&] { return Location{step.peek(), step.code().name(instruction.arg)}; };
  const auto global = [&] {
    return Location{step.frame().globals(), step.code().name(instruction.arg), true};
  };
  const auto cell = [&] {
    return Location{step.frame().slot(instruction.arg), variable_name(step)};
  };
  const auto item = [&] { return Location{step.peek(1), step.peek(), true}; };
  switch (instruction.touch) {
    case Touch::LoadAttr: return before_read(step, stepper, attribute());
    case Touch::StoreAttr: return before_store(step, attribute(), 1);
    case Touch::LoadGlobal: return before_read(step, stepper, global());
    case Touch::StoreGlobal: return before_store(step, global(), 0);
    case Touch::LoadCell: return before_read(step, stepper, cell());
    case Touch::StoreCell: return before_store(step, cell(), 0);
    case Touch::LoadItem:
      // A `Counter` or a `defaultdict` starts from nothing.
      return before_read(step, stepper, item(), PyDict_Check(step.peek(1).ptr()) ? zero : nullptr);
    case Touch::StoreItem:
      if (is_in_statement(step, last_update_)) update_array(step.peek(1));
      return before_store(step, item(), 2);
    case Touch::InPlace:
      last_update_ = &instruction;
      update_array(step.peek(1));
      return note_operands(step);
    case Touch::Contains:
      if (PyDict_Check(step.peek().ptr()) && is_plain_key(step.peek(1)) &&
          !stored_item(step.peek(), step.peek(1))) {
        before_read(step, stepper, {step.peek(), step.peek(1), true}, Py_None);
      }
      return;
    case Touch::Call: return follow_call(step, stepper);
    default: return note_operands(step);
  }
}

void ChangingValues::follow_call(Step& step, Stepper& stepper) {
  static const py::handle getattr = import_forever("builtins", "getattr");
  static const py::handle hasattr = import_forever("builtins", "hasattr");
  static const py::handle setattr = import_forever("builtins", "setattr");
  static const py::handle get = dict_method("get");
  static const py::handle pop = dict_method("pop");
  static const py::handle fill = dict_method("setdefault");
  const auto [function, self, values] = step.call();
  const bool names_attribute = values.size() > 1 && PyUnicode_CheckExact(values[1]);
  if ((function.is(get) || function.is(pop) || function.is(fill)) && self && !values.empty()) {
    const Location location = {self, values[0], true};
    const py::handle fallback = values.size() > 1 ? values[1] : Py_None;
    before_read(step, stepper, location, is_number(fallback) ? fallback : Py_None);
    if (function.is(fill) && is_plain_key(values[0]) && !stored_item(self, values[0]))
      before_write(step, location, fallback);
  } else if (function.is(getattr) && names_attribute) {
    before_read(step, stepper, {values[0], values[1]},
                is_number(values.back()) ? values.back() : Py_None);
  } else if (function.is(hasattr) && names_attribute) {
    if (!stored_attribute(values[0], values[1]))
      before_read(step, stepper, {values[0], values[1]}, Py_None);
  } else if (function.is(setattr) && names_attribute && values.size() == 3) {
    before_write(step, {values[0], values[1]}, values[2]);
  } else if (!read_from_.empty()) {
    for (const py::handle value : values) {
      if (Variable* variable = variable_behind(value)) variable->is_used = true;
    }
  }
}

void ChangingValues::update_array(py::handle array) {
  const PyMappingMethods* slots = Py_TYPE(array.ptr())->tp_as_mapping;
  const bool is_array = PyObject_CheckBuffer(array.ptr()) != 0 && slots != nullptr &&
                        slots->mp_ass_subscript != nullptr;
  if (is_array && !marks_.contains(array.ptr()))
    mark(array, {&new_source("array", py::none(), array)});
}

ChangingValues::Variable* ChangingValues::variable_behind(py::handle number) {
  const auto found = read_from_.find(number.ptr());
  return found != read_from_.end() ? found->second : nullptr;
}

void ChangingValues::note_operands(const Step& step) {
  const Instruction& instruction = step.instruction();
  const bool computes = instruction.touch == Touch::Operands || instruction.touch == Touch::InPlace;
  const int count =
      computes ? instruction.count : static_cast<int>(instruction.touch == Touch::Truth);
  for (int depth = 0; depth < count; ++depth) {
    Variable* variable = variable_behind(step.peek(depth));
    if (variable == nullptr) continue;
    if (instruction.op == Op::Compare && !variable->compared_with &&
        is_number(step.peek(1 - depth))) {
      variable->compared_with = borrow(step.peek(1 - depth));
    } else {
      variable->is_used = true;
    }
  }
}

void ChangingValues::before_read(Step& step, Stepper& stepper, Location location,
                                 py::handle fallback) {
  const auto [owner, key, is_item] = location;
  if (!is_plain_key(key) || is_proxy(owner)) return;
  const py::handle stored = stored_value(owner, key, is_item);
  const py::handle value = stored ? stored : fallback;
  if (!value) return;
  add_history(value, key);
  if (!stored && is_item && !PyDict_CheckExact(owner.ptr())) {  // A `defaultdict` makes one.
    stepper.after(step, [this, name = borrow(key)](Step& next) { add_history(next.peek(), name); });
  }
  if (!may_be_state(value)) return;
  // The program may read `self.calls`, and write `type(self).calls`.
  if (!is_item && stored && is_number(value) && !PyType_Check(owner.ptr())) {
    if (const py::handle type = defining_class(owner, key)) before_read(step, stepper, {type, key});
  }

  const auto [entry, is_new] = variables_.try_emplace({owner.ptr(), py::hash(key)});
  Variable& variable = entry->second;
  if (is_new) {
    // Only this call can have put a proxy there.
    variable = {borrow(owner), borrow(key), is_item, is_proxy(value) ? py::object() : borrow(value),
                !stored};
  }
  if (variable.source != nullptr) {
    if (!is_number(value)) return decide(step, {variable.source});
    return mark_result(step, stepper, {variable.source});
  }
  if (!variable.first) return;
  const Bookkeeping* statement = bookkeeping_at(step);
  variable.read_at = &step.instruction();
  variable.was_counted = statement == nullptr;
  variable.reads += variable.was_counted ? 1 : 0;
  if (statement != nullptr) {
    for (const py::handle name : statement->changed) {
      const bool is_own =
          is_item ? own_attribute(step.frame().slot(0), name).is(owner) : name.is(key);
      if (!is_own) variable.decides.push_back(borrow(name));
    }
  }
  if (is_number(value)) read_from_[value.ptr()] = &variable;
}

void ChangingValues::before_store(Step& step, Location location, int depth) {
  const py::object value = borrow(step.peek(depth));
  Source* source = before_write(step, location, value);
  if (source == nullptr) return;
  // As in `self.step = step = self.step + 1`, or `self.state, y = cell(x, self.state)`.
  for (int at = depth; at < step.height(); ++at) {
    const py::handle other = step.peek(at);
    if (!is_number(value)) {
      source->reaches_graph |= at > depth && other && find_proxy(other);
    } else if (other.is(value)) {
      Sources sources = {source};
      collect(value, sources, 0);
      step.put(at, mark(value, sources));
    }
  }
}

ChangingValues::Source* ChangingValues::before_write(const Step& step, Location location,
                                                     py::handle value) {
  const auto [owner, key, is_item] = location;
  if (!is_plain_key(key) || is_proxy(owner) || !may_be_state(value)) return nullptr;
  const auto [entry, is_new] = variables_.try_emplace({owner.ptr(), py::hash(key)});
  Variable& variable = entry->second;
  if (is_new) variable.owner = borrow(owner);
  if (variable.source != nullptr || !variable.first || !is_new_state(step, variable, value))
    return variable.source;
  variable.source = &new_source("state", key, owner);
  // Nothing has followed the earlier reads. Bookkeeping and the one in `n += 1` are harmless.
  const bool is_update = variable.was_counted && is_in_statement(step, variable.read_at);
  variable.source->reaches_graph = variable.reads > (is_update ? 1 : 0);
  variable.source->decides = variable.decides;
  return variable.source;
}

bool ChangingValues::is_new_state(const Step& step, Variable& variable, py::handle value) {
  if (is_same_value(value, variable.first)) return false;
  // As in `self.odd = not self.odd`. A flag that is only set marks work that is done once.
  if (is_flag_or_text(value))
    return is_flag_or_text(variable.first) && is_in_statement(step, variable.read_at);
  // As in `self.schedule = self.schedule[1:]`.
  const auto is_sequence = [](py::handle h) {
    return PyList_Check(h.ptr()) || PyTuple_Check(h.ptr());
  };
  if (is_sequence(value) && is_sequence(variable.first) &&
      is_in_statement(step, variable.read_at) &&
      !std::ranges::equal(items_of(value), items_of(variable.first)) &&
      std::ranges::all_of(items_of(value), is_atom))
    return true;
  if (!is_number(value)) {
    if (varies_(value, variable.first).cast<bool>()) return true;
    if (variable.first.is_none() && is_tensor(value))
      filled_.emplace_back(borrow(value), &variable);
    return false;
  }
  if (!is_number(variable.first)) {  // It begins here, as in `if self.n is None: self.n = 0`.
    variable.first = borrow(value);
    variable.reads = 0;
    return false;
  }
  // `if size > self.size: self.size = size` keeps the key of a cache.
  return variable.is_used || (variable.compared_with && !value.equal(variable.compared_with));
}

void ChangingValues::note_write(py::handle tensor, bool accumulates) {
  std::erase_if(filled_, [&](const auto& entry) {
    const auto& [filled, variable] = entry;
    if (!as_tensor(filled).is_alias_of(as_tensor(tensor))) return false;
    if (accumulates)
      new_source("history", variable->key, variable->owner, /*is_instruction=*/false)
          .reaches_graph = true;
    return true;
  });
}

void ChangingValues::finish_variables() {
  const bool has_sources = !sources_.empty();
  for (const auto& [address, variable] : variables_) {
    if (!has_sources || !variable.first) continue;
    const py::handle now = stored_value(variable.owner, variable.key, variable.is_item);
    const bool has_moved = now ? !is_same_value(now, variable.first) : !variable.was_missing;
    if (variable.source != nullptr) variable.source->has_moved = has_moved;
    if (now && has_moved && (variable.was_missing || variable.first.is_none()))
      sources_.push_back({.owner = variable.owner, .kept = borrow(now)});
  }
  filled_.clear();
  read_from_.clear();
  variables_.clear();
}

}  // namespace fxx
