// Hands tracked numbers to PyTorch's C functions as `SymInt` and `SymFloat`, so that the recorder
// finds them among the arguments of the operator. Where a function needs a plain int, it is pinned.
#pragma once

#include "fxx/python/compile/rules/context.h"

namespace fxx::compile {

/// Operators may be given boxes for as long as it lives.
class Boxing {
 public:
  explicit Boxing(RuleContext& context);
  Boxing(const Boxing&) = delete;
  Boxing& operator=(const Boxing&) = delete;
  ~Boxing();

  /// A number that is not tracked stays plain.
  c10::Scalar scalar(py::handle number) const;
  /// Also inside a tuple or a list. Anything else stays as it is.
  py::object box(py::handle value) const;

 private:
  RuleContext& context_;
  bool before_;
  size_t tickets_;
};

/// The term in a box, or null.
Term* term_in_box(const c10::IValue& value);

}  // namespace fxx::compile
