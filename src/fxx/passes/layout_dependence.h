// `reshape`, `contiguous` and their kin give a view where sizes and strides allow it, and a copy
// elsewhere. A functional graph has made that choice for good. Mostly nothing can tell, but a write
// to one side can if the other side is read afterwards.
#pragma once

#include "fxx/passes/retrace.h"

namespace fxx {

/// Whether a write of the graph can tell a view from a copy.
bool writes_depend_on_layout(const Graph& graph);

/// Whether it draws random numbers for a tensor whose layout follows that of an input. They fall on
/// the elements in the order of memory.
bool draws_depend_on_layout(const Graph& graph);

/// The same program, but it rejects the sizes and strides for which such a choice would go the
/// other way than it does at typical sizes. It is refused if that would reject the example.
Retraced check_layout_choices(const Program& program, Host& language);

/// The same program, as if no dynamic size had been 0 or 1 in its example.
Retraced with_typical_example(const Program& program, Host& language);

}  // namespace fxx
