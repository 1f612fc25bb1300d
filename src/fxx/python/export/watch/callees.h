// What a call that the user's code makes is for, as far as export cares.
#pragma once

#include <c10/util/flat_hash_map.h>

#include "fxx/python/cpython/step.h"

namespace fxx {

class Callees {
 public:
  enum class Role : uint8_t {
    User,     ///< Its code can be followed.
    Output,   ///< It prints, logs, writes or waits, and the model has no use for its result.
    Open,     ///< It opens a file.
    Message,  ///< It keeps its text for people to read.
    Text,     ///< It makes text of text.
    Harmless,
    Unknown,
  };

  Role role_of(py::handle function);
  /// Takes the place of a call that the world outside would notice.
  void mute(Step& call);
  static void skip(Step& call);

 private:
  ska::flat_hash_map<const PyObject*, std::pair<py::object, Role>> roles_;
};

inline bool is_call(const Step& step) {
  return step.instruction().op == Op::Call || step.instruction().op == Op::CallSpread;
}

}  // namespace fxx
