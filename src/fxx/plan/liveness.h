// Who still reads each value of a graph, and each buffer that the planner has given to values.
#pragma once

#include <c10/util/flat_hash_map.h>

#include "fxx/ir/graph.h"

namespace fxx::plan {

/// The output counts as no call.
class Liveness {
 public:
  explicit Liveness(const Graph& graph);

  /// The readers of `node` read the buffers of its `value`.
  void note(const Node& node, const c10::IValue& value);

  /// Whether no call after `now` reads or makes the value.
  bool ends_at(const Node& value, const Node& now) const;
  bool is_result(const Node& value) const { return values_[value.id()].has_output; }

  /// These three go by all the values noted so far that share the buffer of `tensor`.
  bool is_read_after(const at::Tensor& tensor, const Node& now) const;
  bool is_read_last_by(const at::Tensor& tensor, const Node& now) const;
  bool is_result(const at::Tensor& tensor) const { return readers_of(tensor).has_output; }

 private:
  struct Readers {
    uint32_t last_call = 0;  ///< Its position.
    bool has_output = false;
  };

  Readers readers_of(const at::Tensor& tensor) const;

  const Graph& graph_;
  std::vector<Readers> values_;
  ska::flat_hash_map<const c10::StorageImpl*, Readers> buffers_;
};

}  // namespace fxx::plan
