#pragma once

#include "fxx/ir/graph.h"
#include "fxx/shape/expr.h"

namespace fxx::archive {

/// Adds the nodes for one of PyTorch's functions on numbers, and gives the last, which gets `name`.
/// A function that is no builtin is spelled out with those that are.
Node* add_arithmetic(Graph& graph, const std::shared_ptr<ExprPool>& pool, const Origin& origin,
                     const std::string& target, const Arguments& args, Name name);

}  // namespace fxx::archive
