// What operators write, alias and draw, and what else passes must know of them. Schemas and tags
// tell most of it, and one table has the rest. Tests hold that table against the dispatcher, and
// against what operators really do on PyTorch's samples.
#pragma once

#include <c10/util/ArrayRef.h>
#include <c10/util/SmallVector.h>

#include <string_view>
#include <vector>

#include "fxx/ir/graph.h"

namespace fxx {

enum class Trait : uint8_t {
  UpdatesStatistics,  ///< It writes to its `running_` arguments, which its schema calls inputs.
  HidesView,          ///< It may return an input or a view of one, and its schema does not say so.
  ViewsOrCopies,      ///< Sizes and strides decide whether its result shares its input's memory.
  SeesMemory,         ///< Its result depends on strides and offsets, and not only on values.
  SharesParts,      ///< It gives a sparse tensor on the memory of its arguments, or a part of one.
  GivesContiguous,  ///< Its result is contiguous, whatever the layouts of its inputs.
  GivesUnset,       ///< Its result holds whatever the memory held.
  KeepsOrder,       ///< Its result has the dimensions in the order of its first argument's.
  TakesAnyOrder,    ///< Like those, it is as accurate in any layout. Group norm, for one, is not.
  KeepsValues,      ///< Its result equals its first argument.
  RestridesOnly,    ///< It is a view of any layout, and reads only sizes and strides.
  ReadsShapeOnly,   ///< It reads only the sizes, dtype and device of its first argument.
  AsksType,         ///< It gives Python an answer that dtypes decide.
  AsksSize,         ///< Likewise, but sizes decide.
  SizedByData,      ///< The sizes of its results depend on values.
  SizedAsFirst,     ///< Its result has the sizes of its first argument.
  SizedByScalars,   ///< Any number among its arguments has a say in those sizes.
  IndexesByNumber,  ///< None of its integers has.
  RankedBySize,     ///< The number of its dimensions depends on sizes.
  FixedCount,       ///< It gives a list, whose length does not depend on sizes.
  Infallible,       ///< If it accepts some values, it accepts all. Leaving one out costs only time.
  Divides,          ///< Except that it fails on an integer zero or a negative power.
};

bool has_trait(const Operator& op, Trait trait);
/// Whether a node calls an operator that has it.
bool has_trait(const Node& node, Trait trait);
/// For a bare name such as `einsum`: whether any of its overloads has it.
bool has_trait(std::string_view name, Trait trait);

/// The operators that the table names, each as `name` or `name.overload`.
std::vector<std::string_view> names_in_table();

/// Whether a result may share memory with an argument that it does not write to.
bool may_alias(const Operator& op);

/// The operator that takes the same arguments, less those for results, and writes to none. Or null.
const Operator* functional_twin(const Operator& op);

using Positions = c10::SmallVector<size_t, 2>;

/// The arguments that a call may write to.
Positions written_arguments(const Operator& op, c10::ArrayRef<c10::IValue> arguments);
Positions written_arguments(const Node& call);

/// Whether a call may draw random numbers.
bool draws(const Operator& op, c10::ArrayRef<c10::IValue> arguments);
bool draws(const Node& call);

/// What a call of an operator gives for a position in its schema. Null if it leaves the default.
const Argument* given_argument(const Node& call, size_t position);

}  // namespace fxx
