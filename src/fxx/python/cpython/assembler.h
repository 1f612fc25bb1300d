// Makes the code object of a function without branches. CPython's compiler would take ten times
// as long as tracing the graph that the function comes from.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <string>

#include "fxx/python/cpython/python.h"

namespace fxx {

class Assembler {
 public:
  struct Header {
    py::str name;
    py::str file;
    int first_line;
    /// Positional parameters, keyword-only ones, `*args`, `**kwargs`, and then the other variables.
    py::list variables;
    int positional = 0;
    int keyword_only = 0;
    bool has_rest = false;
    bool has_options = false;
  };
  enum class Container : uint8_t { List, Tuple, Dict, Slice };

  explicit Assembler(Header header);

  /// What follows stands on this line of the source.
  void line(int number) { line_ = number; }
  void load(int variable);
  void store(int variable);
  /// For None, numbers, strings and tuples of them.
  void load_constant(py::handle value);
  void load_global(py::handle name);
  void load_attribute(py::handle name);
  void build(Container container, int items);

  /// A call is these three, with the function loaded after the first and the arguments after the
  /// second.
  void begin_call();
  void begin_arguments();
  /// The last of the arguments have the names in `keywords`.
  void end_call(int arguments, const py::tuple& keywords);

  /// Returns the top of the stack.
  void leave();
  py::object finish() const;

 private:
  /// Objects that instructions name by their index.
  struct Pool {
    py::list items;
    ska::flat_hash_map<const PyObject*, int> index;
    int add(py::handle item);
  };
  void emit(int opcode, int arg, int stack_effect);

  Header header_;
  std::string code_;
  std::string lines_;
  Pool constants_;
  Pool names_;
  int line_;
  int last_line_;
  int depth_ = 0;
  int max_depth_ = 0;
};

}  // namespace fxx
