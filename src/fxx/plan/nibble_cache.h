// Copies of quantized weights with four bits for each code, which all plans share.
//
// A frozen input may change all the same, and its version counter does not show every write. So
// its storage is made copy-on-write, with no other owner: nothing is copied, but any mutable access
// ends that state. From then on products read the weight where it lies, since whoever took the
// pointer may write through it at any time.
#pragma once

#include "fxx/plan/plan.h"

namespace fxx::plan {

/// For a product of `plan`, once the workspace has the inputs. Null if there is no copy to trust.
c10::Storage find_nibbles(const Plan& plan, const kernels::Gemm& task, const Workspace& space);
/// Frees the copies of weights that no longer exist.
void trim_nibbles();

}  // namespace fxx::plan
