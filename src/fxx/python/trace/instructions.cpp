// What a session does before each instruction other than a call. Where an instruction must give
// another result than it would, its operands are swapped for ones that give it, or for harmless
// ones whose result is then replaced.
#include "fxx/python/convert/hooks.h"
#include "fxx/python/convert/values.h"
#include "fxx/python/objects/attributes.h"
#include "fxx/python/trace/builder.h"
#include "fxx/python/trace/proxy.h"
#include "fxx/python/trace/session.h"

namespace fxx {
namespace {

bool is_sequence(py::handle object) {
  return PyTuple_Check(object.ptr()) || PyList_Check(object.ptr());
}

/// Whether a change to such an attribute is a change of the model's state.
bool is_state(py::handle value) {
  return value.is_none() || (PyNumber_Check(value.ptr()) != 0 && !is_proxy(value));
}

}  // namespace

bool shows_proxy(py::handle value) {
  static const py::handle marker = interned("Proxy(");
  if (PyTuple_CheckExact(value.ptr())) return std::ranges::any_of(items_of(value), shows_proxy);
  return PyUnicode_Check(value.ptr()) && PyUnicode_Contains(value.ptr(), marker.ptr()) == 1;
}

bool TraceSession::watches(py::handle code) {
  return !code.attr("co_filename").attr("startswith")(hooks().UNWATCHED_PATHS).cast<bool>();
}

void TraceSession::before(Step& step) {
  if (!excuses_.empty()) within_excuse(step);
  changing_.before(step, *stepper_);
  if (has_texts_) before_reading_text(step);
  const Instruction& instruction = step.instruction();
  if (instruction.touch == Touch::MatchClass && is_proxy(step.peek(2))) {
    const py::object stand_in = policy_.attr("match_class")(step.peek(2), step.peek(1));
    step.put(1, stand_in);
  }
  switch (instruction.op) {
    case Op::LoadAttr: return before_load(step, step.peek(), step.code().name(instruction.arg));
    case Op::StoreAttr:
      if (paths_.count(step.peek().ptr()) > 0 && is_module(step.peek())) {
        policy_.attr("before_store")(step.peek(), step.code().name(instruction.arg), step.peek(1));
      }
      return;
    case Op::CallSpread: before_spread(step); [[fallthrough]];
    case Op::Call: return before_call(step);
    case Op::Is:
    case Op::JumpIfNone: return before_is(step);
    case Op::Compare:
    case Op::Contains: return before_comparison(step);
    case Op::ListExtend:
    case Op::ListAppend:
    case Op::ListToTuple: return before_list_edit(step);
    case Op::UnpackStar: return before_unpack_star(step);
    case Op::Return: return before_return(step);
    default: return;
  }
}

/// Joining, storing and printing such a string need no values. Looking into it does.
void TraceSession::before_reading_text(Step& step) const {
  const Instruction& instruction = step.instruction();
  const auto read = [&](int first, int count, int stride = 1) {
    for (int depth = first; depth < first + (count * stride); depth += stride) {
      if (shows_proxy(step.peek(depth))) step.put(depth, spell_out(step.peek(depth)));
    }
  };
  if (instruction.op == Op::Compare || instruction.op == Op::Contains) {
    for (const int depth : {0, 1}) {
      const py::handle list = step.peek(depth);
      if (PyList_CheckExact(list.ptr()) && std::ranges::any_of(items_of(list), shows_proxy))
        step.put(depth, spell_out(list));
    }
    return read(0, 2);
  }
  switch (instruction.touch) {
    case Touch::LoadItem: return read(0, 2);
    case Touch::LoadSlice: return read(2, 1);
    case Touch::StoreItem:
    case Touch::DeleteItem: return read(0, 1);
    case Touch::Iterate: return read(0, PyUnicode_Check(step.peek().ptr()) ? 1 : 0);
    case Touch::Keys: return read(1, instruction.count, 2);
    case Touch::Hash: return read(0, instruction.count);
    default: return;
  }
}

void TraceSession::before_load(Step& step, py::handle owner, py::handle name) {
  static const py::handle training = interned("training");
  static const py::handle class_name = interned("__class__");
  if (name.is(class_name) && is_proxy(owner)) {
    stepper_->after(step, [type = policy_.attr("class_of")(owner)](Step& next) {
      if (!type.is_none() && PyType_Check(next.peek().ptr())) next.put(0, type);
    });
  }
  if (paths_.count(owner.ptr()) == 0) return;
  if (const py::handle value = own_attribute(owner, name)) {
    if (!is_state(value)) return;
    // As for a flag that keeps a warning from being repeated.
    if (PyBool_Check(value.ptr()) && !name.is(training)) {
      const Bookkeeping* statement = changing_.bookkeeping_at(step);
      const auto is_flag = [&](py::handle changed) { return changed.is(name); };
      if (statement != nullptr && std::ranges::all_of(statement->changed, is_flag)) return;
    }
    const bool is_first = reads_[{owner.ptr(), name.ptr()}]++ == 0;
    if (is_first && name.is(training)) policy_.attr("note_mode")(owner);
  } else if (const py::handle member = registered_member(owner, name);
             member && may_replace_member(tracer_, member)) {
    stepper_->after(step, [this, key = borrow(name), held = borrow(member)](Step& next) {
      if (next.peek().is(held)) next.put(0, tracer_.attr("getattr")(key, held, member_proxies_));
    });
  }
}

void TraceSession::before_is(Step& step) {
  const bool binary = step.instruction().op == Op::Is;
  const py::handle a = step.peek();
  const py::handle b = binary ? step.peek(1) : py::handle(Py_None);
  if (!is_proxy(a) && !is_proxy(b)) return;
  const bool same = policy_.attr("is_same")(b, a).cast<bool>();
  step.put(0, same ? py::object(py::none()) : py::bool_(true));
  if (binary) step.put(1, py::none());
}

/// Python compares containers item by item, and would ask for the truth of each comparison.
void TraceSession::before_comparison(Step& step) {
  const py::handle left = step.peek(1);
  const py::handle right = step.peek();
  if (step.instruction().op == Op::Contains) {
    if (!is_proxy(right) && find_proxy(left)) step.put(0, policy_.attr("as_whole")(right, true));
  } else if (is_sequence(left) && is_sequence(right) && (find_proxy(left) || find_proxy(right))) {
    step.put(1, policy_.attr("as_whole")(left, false));
  }
}

/// Once a proxy of unknown length is starred into a list, a proxy for the list takes its place.
void TraceSession::before_list_edit(Step& step) {
  const Op op = step.instruction().op;
  const int depth = op == Op::ListToTuple ? 0 : step.instruction().arg;
  if (!is_proxy(step.peek(depth)) && (op != Op::ListExtend || !is_proxy(step.peek()))) return;
  py::object result;
  if (op == Op::ListToTuple) {
    result = policy_.attr("to_tuple")(step.peek());
  } else {
    result = policy_.attr("extend")(step.peek(depth), op == Op::ListAppend
                                                          ? py::object(py::make_tuple(step.peek()))
                                                          : borrow(step.peek()));
    if (!is_proxy(result)) return step.put(0, result);
    step.put(0, py::tuple());
  }
  step.put(depth, py::list());
  stepper_->after(
      step, [result, place = std::max(depth - 1, 0)](Step& next) { next.put(place, result); });
}

void TraceSession::before_unpack_star(Step& step) {
  if (!is_proxy(step.peek())) return;
  const int leading = step.instruction().arg % 256;
  const py::object parts =
      policy_.attr("unpack_star")(step.peek(), leading, step.instruction().arg / 256);
  if (parts.is_none()) return;
  step.put(0, parts[py::int_(0)]);
  stepper_->after(step, [leading, middle = py::object(parts[py::int_(1)])](Step& next) {
    next.put(leading, middle);
  });
}

void TraceSession::before_return(const Step& step) {
  const auto handler_for = [this](py::handle code) {
    return py::handle(
        PyDict_GetItem(on_return_.ptr(), py::int_(reinterpret_cast<intptr_t>(code.ptr())).ptr()));
  };
  // PyTorch builds its context managers from one another. Only the outermost is the program's.
  if (const py::handle handler = handler_for(step.frame().code);
      handler && !handler_for(step.frame().caller().code)) {
    handler(policy_, step.frame().local(0));
  }
}

/// The program may be on this path only because a condition was set aside, so a plain value must
/// not lead it to raise.
void TraceSession::within_excuse(Step& step) {
  const Instruction& instruction = step.instruction();
  while (!excuses_.empty() && excuses_.back().frame == step.frame().raw &&
         (excuses_.back().join == instruction.offset || instruction.op == Op::Return)) {
    excuses_.pop_back();
  }
  if (excuses_.empty() || excuses_.back().frame != step.frame().raw) return;
  if (instruction.op == Op::Raise) refuse_trace(py::make_tuple("check"));
  if (instruction.op != Op::JumpIf || is_proxy(step.peek())) return;
  const std::optional<Check> found = find_check(step.code(), instruction);
  if (!found || found->join >= 0 ||
      found->truth == static_cast<bool>(py::bool_(borrow(step.peek()))))
    return;
  policy_.attr("fail_unless_excused")();
  step.put(0, py::bool_(found->truth));
}

}  // namespace fxx
