// What each C callable reads and changes. One that has no rule is a break.
#pragma once

#include "fxx/compile/engine.h"

namespace fxx::compile {

struct Rule {
  /// Makes the call. A method's `self` is its first argument.
  using Handler = py::object(Engine&, Call&, const Rule&);

  /// Modules or classes, by their names in C. `new` stands for constructors, whose names are those
  /// of their classes, and `slot` for the special methods of any class.
  std::string_view owners;
  /// A final `*` matches any ending.
  std::string_view names;
  Handler* handler;
  /// How it reads its arguments, a letter for each. The last serves for the rest.
  ///
  ///   -  not at all          l  its length                 t  its truth
  ///   i  iterates over it    d  deeply, as `==` does       r  deeply, with addresses
  ///   c  deeply, also what it yields                     n  deeply, but not its numbers
  ///   f  calls it            k  calls it, and reads the result deeply
  std::string_view reads = "d";
  size_t least = 0;  ///< With fewer arguments it only raises.
};

std::span<const Rule> python_rules();
std::span<const Rule> torch_rules();
const Rule* find_rule(std::string_view owner, std::string_view name, bool wildcards = true);
/// The rule for a function, a method or a class that is written in C, or null.
const Rule* native_rule(py::handle callee);

/// Applies `reads` to the arguments from `first` on. It may replace some by watched ones.
void read_arguments(Engine& engine, Call& call, std::string_view reads, size_t first = 0);
/// Reads an iterable deeply, or gives one that does so as it goes.
py::object inspecting(Engine& engine, py::handle iterable);
std::string describe_callee(const Call& call);

/// It gives the same for the same arguments, and changes nothing.
Rule::Handler pure;
/// A class's own call, `__new__` and then `__init__`.
Rule::Handler construct;
/// It gives something about the process, which a guard asks again.
Rule::Handler query;
/// It gives nothing, and must happen on every call.
Rule::Handler effect;
/// Likewise, and it looks at the frames of its callers.
Rule::Handler located_effect;
/// It becomes one node, which makes the same call each time the graph runs.
Rule::Handler opaque;
/// Likewise, and it changes its first argument out of sight.
Rule::Handler opaque_change;
Rule::Handler unknown;
/// Likewise, but it is known to change nothing.
Rule::Handler unknown_computation;

/// As `opaque`. `examine` is shown the result first.
py::object repeat_in_graph(Engine& engine, const Call& call,
                           c10::function_ref<void(py::handle)> examine = {});

/// `copy` or `deepcopy` of a tensor as operators. Null if that would not be the same.
py::object copy_tensor(Engine& engine, const Call& call);

}  // namespace fxx::compile
