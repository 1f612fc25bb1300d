// What each C callable reads and changes. One that has no rule is a break.
#pragma once

#include "fxx/python/compile/rules/context.h"

namespace fxx::compile {

/// What a callable does with an argument, and so what the guards must hold of it.
enum class Read : uint8_t {
  Stored,  ///< Nothing: it only keeps or returns it.
  Length,
  Truth,
  Iterated,
  Deep,              ///< All that it holds, as `==` does.
  DeepItems,         ///< The same, and also what it yields.
  DeepAndAddresses,  ///< As `repr` does.
  DeepButNumbers,
  Called,
  CalledAsKey,  ///< It calls it, and reads the result deeply.
};

/// One for each positional argument. The last serves for the rest.
class Reads {
 public:
  template <std::same_as<Read>... Rest>
  // NOLINTNEXTLINE(misc-explicit-constructor): a table gives one without braces.
  constexpr Reads(Read first, Rest... rest) : each_{first, rest...}, last_(sizeof...(rest)) {}

  constexpr Read operator[](size_t position) const { return each_[std::min(position, last_)]; }
  constexpr Read last() const { return each_[last_]; }

 private:
  std::array<Read, 3> each_;
  size_t last_;
};

struct Rule {
  /// Makes the call. A method's `self` is its first argument.
  using Handler = py::object(RuleContext&, Call&, const Rule&);

  /// For a callable that only raises if it gets fewer arguments.
  constexpr Rule needs(size_t count) const { return {owners, names, handler, reads, count}; }

  /// Modules or classes, by their names in C. `new` stands for constructors, whose names are those
  /// of their classes, and `slot` for the special methods of any class.
  std::string_view owners;
  /// A final `*` matches any ending.
  std::string_view names;
  Handler* handler;
  Reads reads = Read::Deep;
  size_t least_arguments = 0;
};

std::span<const Rule> python_rules();
std::span<const Rule> torch_rules();
const Rule* find_rule(std::string_view owner, std::string_view name, bool wildcards = true);
/// The rule for a function, a method or a class that is written in C, or null.
const Rule* native_rule(py::handle callee);

/// Applies `reads` to the arguments from `first` on. It may replace some by watched ones.
void read_arguments(RuleContext& context, Call& call, Reads reads, size_t first = 0);
/// Reads an iterable deeply, or gives one that does so as it goes.
py::object inspecting(RuleContext& context, py::handle iterable);
std::string describe_callee(const Call& call);

/// It gives the same for the same arguments, and changes nothing.
Rule::Handler pure;
/// It gives something about the process, which a guard asks again.
Rule::Handler query;
/// It has an `lru_cache`.
Rule::Handler call_cached;
/// It gives nothing, and must happen on every call.
Rule::Handler effect;
/// Likewise, and it looks at the frames of its callers.
Rule::Handler located_effect;
/// It becomes one node, which makes the same call each time the graph runs.
Rule::Handler opaque;
/// Likewise, and it changes its first argument out of sight.
Rule::Handler opaque_change;
/// As `opaque`, for a function that Dynamo traces, and that so changes nothing in Python.
Rule::Handler unwatched;
/// The user has promised that it always gives the same.
Rule::Handler constant_result;
/// It is a method of `random.Random` that gives one number.
Rule::Handler draw;
Rule::Handler unknown;
/// Likewise, but it is known to change nothing.
Rule::Handler unknown_computation;

/// `backward()` as a node of the graph, whose results are the gradients that it sets.
py::object backward(RuleContext& context, Call& call, const Rule& rule);
/// As `opaque`. `examine` is shown the result first.
py::object repeat_in_graph(RuleContext& context, const Call& call,
                           c10::function_ref<void(py::handle)> examine = {});

/// `copy` or `deepcopy` of a tensor as operators. Null if that would not be the same.
py::object copy_tensor(RuleContext& context, const Call& call);

/// Whether a number that varies is among these, or in their lists and tuples.
bool holds_tracked(const RuleContext& context, py::handle data);

// numpy.cpp

/// Whether it is an array, or a scalar that a node computes.
bool is_numpy_data(const RuleContext& context, py::handle value);
/// A function of NumPy's, or one that converts between arrays and tensors.
Rule::Handler call_numpy;
/// An operator or a builtin with such an operand. Null if it has not made the call.
py::object compute_with_numpy(RuleContext& context, const Call& call);
/// Takes over an instruction that reads an array's shape or the like, and says whether it did.
bool delegate_array_attribute(RuleContext& context, Step& step);

}  // namespace fxx::compile
