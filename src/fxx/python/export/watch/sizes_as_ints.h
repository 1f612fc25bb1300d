// Makes symbolic numbers look like plain ones to the user's code: to `isinstance` and `type`, and
// as text. Text has the example's digits. It is followed by its address, and fixes the number only
// if it serves as more than a message.
#pragma once

#include "fxx/python/cpython/stepper.h"
#include "fxx/python/export/watch/code_facts.h"

namespace fxx {

/// There can be one at a time.
class SizesAsInts {
 public:
  explicit SizesAsInts(Callees& callees);
  SizesAsInts(const SizesAsInts&) = delete;
  SizesAsInts& operator=(const SizesAsInts&) = delete;
  ~SizesAsInts();

  /// For a call of `type`.
  static void disguise_type(Step& call);
  /// It must see every instruction of the user's.
  void follow_text(Step& step, Stepper& stepper);
  /// The model has let a value decide something, or returned it.
  void use(py::handle value);
  /// Whether text has been made that `follow_text` did not see.
  bool has_loose_text() const { return !spelled_.empty(); }
  void use_loose_text();

  /// Gives what the user's code should see of a number in its text.
  py::object spell(py::handle number);

 private:
  using Numbers = std::vector<py::object>;

  void collect(py::handle value, Numbers& numbers, int depth = 0) const;
  Numbers on_stack(const Step& step, int count) const;
  void follow_call(Step& step, Stepper& stepper);
  void mark_result(Step& next, Numbers numbers);

  Callees& callees_;
  Numbers spelled_;  ///< Since the last instruction.
  ska::flat_hash_map<const PyObject*, std::pair<py::object, Numbers>> texts_;
};

}  // namespace fxx
