// Constants in the form that a kernel wants, shared by the plans of one program.
#pragma once

#include <c10/util/FunctionRef.h>

#include <map>
#include <span>
#include <unordered_map>

#include "fxx/plan/layout.h"
#include "fxx/record/program.h"
#include "fxx/targets/cpu/tasks.h"

namespace fxx::plan {

/// For a weight whose dimensions are columns, channels and taps. Nothing unless all its taps are
/// evenly spaced.
std::optional<kernels::Filter> filter_of(const at::Tensor& weight);
/// Whether it is float, or bfloat16 for the processor's own products.
bool is_packable(const at::Tensor& weight);
/// A weight of bfloat16 is packed with its channels last, and two numbers as one float.
at::Tensor pack(const at::Tensor& weight);

class Weights {
 public:
  /// Packs each tensor of the state that only layers read, and that nothing else holds. A fake
  /// tensor takes its place, so the weight is not held twice. This comes before any other call.
  void pack_in_place(const Program& program, std::span<at::Tensor> state);
  /// The panels for such a fake, or a stand-in with its layout. Undefined for any other tensor.
  at::Tensor panels_of(const at::Tensor& weight) const;
  /// A copy of the whole weight for a tensor on the storage of such a fake. Any other as it is.
  at::Tensor unpacked(const at::Tensor& tensor) const;

  /// What `make` gives. It must depend only on `sources`, of which some may be undefined, and on
  /// what `form` says.
  at::Tensor derived(std::string form, std::vector<at::Tensor> sources,
                     c10::function_ref<at::Tensor()> make);
  /// Forgets those that no plan holds.
  void trim();

  /// A pointer that was taken earlier may write to an input, and nothing would tell.
  bool may_pack_inputs = false;

 private:
  struct Packed {
    at::Tensor fake;
    at::Tensor panels;
  };
  struct Entry {
    at::Tensor tensor;
    std::vector<at::Tensor> sources;  ///< So that their addresses stay theirs.
  };

  std::unordered_map<const c10::StorageImpl*, Packed> packed_;
  std::map<std::pair<std::string, std::vector<int64_t>>, Entry> entries_;
};

}  // namespace fxx::plan
