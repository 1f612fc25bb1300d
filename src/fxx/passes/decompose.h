#pragma once

#include <exception>

#include "fxx/passes/retrace.h"

namespace fxx {

class DecompositionTable {
 public:
  enum class Entry : uint8_t { None, CompositeKernel, Function };

  virtual ~DecompositionTable() = default;
  virtual Entry find(const Operator& op) = 0;
  /// Calls the function for an operator. Nothing if it declines.
  virtual std::optional<Stack> call(const Operator& op, const Stack& arguments) = 0;
  /// Takes the error of a kernel. It throws if that is an interrupt, or if a function has failed.
  virtual void raise_if_fatal(const std::exception_ptr& error) = 0;
};

/// Replaces the operators of the table, and those that hide whether they alias or write, by the
/// operators that they call. Autocast becomes casts, and `no_grad` becomes `detach`. An operator
/// stays if replacing it would fix a dynamic dimension, rule out a size of 1, or change a layout
/// that the graph can tell.
Retraced decompose(const Program& program, DecompositionTable& table, Host& language);

}  // namespace fxx
