// `min` and `max` of one-element tensors and numbers, which decide on data and yet need no break.
//
// The exact way is to guess: the program gets the winner, and the graph checks each comparison, so
// each outcome has a graph. Without gradients, one graph with `where` serves all outcomes, as long
// as the program does nothing that would tell its result from the winner. So the guess is put off
// until it does.
#pragma once

#include "fxx/compile/call.h"
#include "fxx/cpython/step.h"

namespace fxx::compile {

class Engine;

struct Choice {
  py::object stand_in;  ///< What the program has: a view of the winner, or an equal number.
  py::object selected;  ///< The result of `where`.
  Objects candidates;
  bool largest;
  py::object winner;  ///< Null until it is guessed.
};

/// Makes a call of `min` or `max`. Null for other arguments.
py::object choose(Engine& engine, const Call& call, bool largest);

/// Gives an instruction what it needs in the place of each stand-in among its operands.
void resolve_choices(Engine& engine, Step& step);

}  // namespace fxx::compile
