// Finds the histories among changing values: lists and their like that the program adds to or takes
// from, and also reads, and the iterators that it advances.
#include <algorithm>

#include "fxx/ir/words.h"
#include "fxx/python/model/channels.h"
#include "fxx/python/trace/changing.h"
#include "fxx/python/trace/proxy.h"

namespace fxx {
namespace {

constexpr Words kAdding("append appendleft extend extendleft insert add update");
constexpr Words kRearranging("pop popleft rotate reverse remove discard");

/// Whether `index` counts from the end, and stays among the last `count` items.
bool is_among_last(py::handle index, Py_ssize_t count) {
  if (!PyLong_CheckExact(index.ptr())) return false;
  const Py_ssize_t position = PyNumber_AsSsize_t(index.ptr(), nullptr);
  return position < 0 && position >= -count;
}

/// Whether a later call might go on with it. One that only the stack holds ends with this call.
bool is_shared_iterator(py::handle object) {
  return PyIter_Check(object.ptr()) != 0 && Py_REFCNT(object.ptr()) > 1 &&
         !py::hasattr(py::type::handle_of(object), "write");
}

bool advances_iterators(py::handle function) {
  if (PyFunction_Check(function.ptr())) return false;  // Its own instructions are watched.
  return !PyCFunction_Check(function.ptr()) ||
         !Words("next isinstance hasattr getattr")
              .contains(reinterpret_cast<PyCFunctionObject*>(function.ptr())->m_ml->ml_name);
}

}  // namespace

void ChangingValues::add_history(py::handle container, py::handle name) {
  static const py::handle deque = import_forever("collections", "deque");
  if (PyList_CheckExact(container.ptr()) || PySet_CheckExact(container.ptr()) ||
      PyDict_Check(container.ptr()) || py::type::handle_of(container).is(deque)) {
    histories_.try_emplace(container.ptr(), History{borrow(container), borrow(name)});
  }
}

/// The result of `next` is followed as a value, by the policy.
void ChangingValues::follow_iterators(const Step& step, Stepper& stepper) {
  const auto advance = [&](py::handle object) {
    if (is_shared_iterator(object)) decide(step, {&new_source("iterator", py::none(), object)});
  };
  if (step.instruction().touch == Touch::Iterate) {
    const py::handle channel = channel_read_by(step);
    if (channel) decide(step, {&new_source("channel", py::none(), channel)});
    return advance(step.peek());
  }
  if (step.instruction().touch != Touch::Call) return;
  auto [function, self, values] = step.call();
  if (self) values.push_back(self.ptr());
  if (std::ranges::none_of(values, PyIter_Check) || !advances_iterators(function)) return;
  std::ranges::for_each(values, advance);
  // C code takes the items, so no instruction shows what becomes of them.
  passed_up_.clear();
  stepper.after(step, [this](Step& next) {
    if (passed_up_.empty()) return;
    Sources sources = passed_up_;
    collect(next.peek(), sources, 0);
    if (is_proxy(next.peek()) || PyBool_Check(next.peek().ptr())) return decide(next, sources);
    if (!next.peek().is_none() && !PyList_Check(next.peek().ptr()))
      next.put(0, mark(next.peek(), sources));
  });
}

ChangingValues::History* ChangingValues::history_of(py::handle container) {
  const auto found = histories_.find(container.ptr());
  return found != histories_.end() && !found->second.is_reset ? &found->second : nullptr;
}

void ChangingValues::follow_histories(Step& step) {
  const Instruction& instruction = step.instruction();
  switch (instruction.touch) {
    case Touch::Truth:
    case Touch::Iterate:
    case Touch::Contains: return read_history(step, step.peek());
    case Touch::LoadSlice: return read_history(step, step.peek(2));
    case Touch::LoadItem:
      if (const History* history = history_of(step.peek(1))) {
        const auto added = [&] {
          return PyObject_Size(step.peek(1).ptr()) - Py_SIZE(history->first.ptr());
        };
        if (history->source == nullptr ||
            !is_among_last(step.peek(), std::max<Py_ssize_t>(added(), 1)))
          read_history(step, step.peek(1));
      }
      return;
    case Touch::StoreSlice:
    case Touch::StoreItem:
      if (step.instruction().touch == Touch::StoreSlice || PySlice_Check(step.peek().ptr())) {
        const int depth = step.instruction().touch == Touch::StoreSlice ? 2 : 1;
        if (History* history = history_of(step.peek(depth))) change_history(*history);
      }
      return;
    case Touch::InPlace:
      if (History* history = history_of(step.peek(1))) change_history(*history);
      return read_history(step, step.peek());
    case Touch::Operands:
      for (int depth = 0; depth < instruction.count; ++depth) read_history(step, step.peek(depth));
      return;
    case Touch::Call: {
      const auto [function, self, values] = step.call();
      if (PyFunction_Check(function.ptr())) return;  // Its own instructions are watched.
      for (const py::handle value : values) read_history(step, value);
      History* history = self ? history_of(self) : nullptr;
      if (history != nullptr && Py_IS_TYPE(function.ptr(), &PyMethodDescr_Type))
        follow_method(step, *history,
                      py::handle(PyDescr_NAME(function.ptr())).cast<std::string_view>());
      return;
    }
    default: return;
  }
}

void ChangingValues::follow_method(const Step& step, History& history, std::string_view name) {
  if (name == "clear") {
    history.is_reset = !history.is_read && history.source == nullptr;
    return;
  }
  // The items of a dict are variables of their own, as far as the program names their keys.
  if (PyDict_Check(history.container.ptr()) ? name == "popitem"
                                            : kAdding.contains(name) || kRearranging.contains(name))
    change_history(history);
  if (!kAdding.contains(name) && step.code().after(step.instruction())->op != Op::Drop)
    read_history(step, history.container);
}

void ChangingValues::read_history(const Step& step, py::handle container) {
  History* history = history_of(container);
  if (history == nullptr || history->is_read) return;
  const Bookkeeping* statement = bookkeeping_at(step);
  history->is_read = statement == nullptr;
  if (statement == nullptr) return;
  for (const py::handle name : statement->changed) {
    if (!name.is(history->name)) history->decides.push_back(borrow(name));
  }
}

void ChangingValues::change_history(History& history) {
  if (history.source != nullptr) return;
  history.first = own(PySequence_List(history.container.ptr()));
  history.source = &new_source("history", history.name, history.container);
}

void ChangingValues::finish_histories() {
  const auto is_same = [](py::handle a, py::handle b) { return a.is(b); };
  for (const auto& [address, history] : histories_) {
    if (history.source == nullptr) continue;
    const py::object now = own(PySequence_List(history.container.ptr()));
    history.source->reaches_graph = history.is_read;
    history.source->decides = history.decides;
    history.source->has_moved =
        !std::ranges::equal(items_of(now), items_of(history.first), is_same);
  }
  histories_.clear();
}

}  // namespace fxx
