#pragma once

#include <c10/util/SmallVector.h>

#include "fxx/python/compile/heap/kinds.h"

namespace fxx::compile {

/// A call that the program is about to make.
struct Call {
  Call(py::handle callee, std::span<PyObject* const> values, py::handle keywords = {})
      : callee(borrow(callee)), keywords(borrow(keywords)) {
    for (PyObject* value : values) this->values.push_back(borrow(value));
  }

  /// Of the positional arguments.
  size_t count() const { return values.size() - (keywords ? items_of(keywords).size() : 0); }
  /// Null if it was not given.
  py::handle operator[](size_t position) const {
    return position < count() ? py::handle(values[position]) : py::handle();
  }
  py::handle keyword_of(size_t position) const { return items_of(keywords)[position - count()]; }
  std::span<PyObject* const> pointers() const {
    return pointers_to({values.data(), values.size()});
  }
  Objects arguments() const { return {values.begin() + (has_bound_self ? 1 : 0), values.end()}; }

  void prepend(py::handle value) { values.insert(values.begin(), borrow(value)); }
  /// The same arguments for another callee.
  Call to(py::handle other) const {
    Call call = *this;
    call.callee = borrow(other);
    return call;
  }

  py::object run() const {
    const size_t skipped = has_bound_self ? 1 : 0;
    return own(PyObject_Vectorcall(callee.ptr(), pointers().data() + skipped, count() - skipped,
                                   keywords.ptr()));
  }

  py::object callee;
  c10::SmallVector<py::object, 6> values;  ///< The positional arguments, and then the named ones.
  py::object keywords;                     ///< A tuple of their names, or null.
  bool is_helper = false;                  ///< Whether the callee is one of the engine's own.
  bool has_bound_self = false;  ///< Whether the first value is one that the callee holds already.
};

}  // namespace fxx::compile
