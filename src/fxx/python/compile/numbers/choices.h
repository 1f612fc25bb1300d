// `min` and `max` of one-element tensors and numbers, which decide on data and yet need no break.
//
// The exact way is to speculate: the program gets the winner, and the graph checks each comparison,
// so each outcome has a graph. Without gradients, one graph with `where` serves all outcomes, as
// long as the program does nothing that would tell its result from the winner. So speculating is
// put off until it does.
#pragma once

#include "fxx/python/compile/engine/call.h"
#include "fxx/python/cpython/step.h"

namespace fxx::compile {

class RuleContext;

struct Choice {
  py::object stand_in;  ///< What the program has: a view of the winner, or an equal number.
  py::object selected;  ///< The result of `where`.
  Objects candidates;
  bool largest;
  py::object winner;  ///< Null until the graph speculates.
};

/// Makes a call of `min` or `max`. Null for other arguments.
py::object choose(RuleContext& context, const Call& call, bool largest);

/// Gives an instruction what it needs in the place of each stand-in among its operands.
void resolve_choices(RuleContext& context, Step& step);

}  // namespace fxx::compile
