// The operators that training spends its passes over memory in, as arithmetic that a plan fuses.
#pragma once

#include "fxx/ir/target.h"

namespace fxx::training {

/// Makes the results of an operator of its arguments. None if it does not suit them. After
/// those of a batch norm come the new values of its statistics.
using FusedFormula = Stack (*)(const Stack& arguments);

/// Null if there is none.
FusedFormula find_formula(const Operator& op);

}  // namespace fxx::training
