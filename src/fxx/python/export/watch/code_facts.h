// What can be told about a function from its code and its name. It is worked out once for each.
#pragma once

#include <c10/util/flat_hash_map.h>
#include <c10/util/hash.h>

#include <vector>

#include "fxx/python/convert/source_locator.h"
#include "fxx/python/cpython/step.h"

namespace fxx {

struct CodeFacts {
  static const CodeFacts& of(py::handle code);
  bool is_users() const { return author == Author::User; }

  Author author;

  // The rest is known only for the user's code.
  std::vector<py::handle> globals;
  std::vector<py::handle> stored_globals;
  std::vector<py::handle> attributes;
  std::vector<py::handle> stored_attributes;
  bool stores_cells = false;
  bool names_source = false;   ///< Of random numbers, times or data from outside.
  bool asks_identity = false;  ///< With `is` between two variables.
  bool asks_type = false;      ///< It names `type`, and a type of numbers or `__name__`.
  bool asks_class = false;     ///< It names `Parameter`, or both `type` and `Tensor`.
};

/// Whether the running function is the user's, or at most `depth` of PyTorch's calls away from one.
/// Those of Python's own library do not count.
bool is_called_by_user(int depth = 0);

/// What a call that the user's code makes is for, as far as export cares.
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
  using Key = std::pair<const void*, const void*>;
  static Key key_of(py::handle function);

  ska::flat_hash_map<Key, std::pair<py::object, Role>, c10::hash<Key>> roles_;
};

std::string function_name(py::handle function);
/// Whether it asks what a value is, which stays the same when the value changes.
bool is_type_test(py::handle function);

inline bool is_call(const Step& step) {
  return step.instruction().op == Op::Call || step.instruction().op == Op::CallSpread;
}

}  // namespace fxx
