#include "fxx/plan/liveness.h"

#include "fxx/plan/buffers.h"
#include "fxx/shape/tensors.h"

namespace fxx::plan {

Liveness::Liveness(const Graph& graph) : graph_(graph), values_(graph.id_limit()) {
  for (const Node& node : graph.nodes()) {
    values_[node.id()].last_call = graph.position(node);
    for (const Use& use : node.inputs()) {
      Readers& readers = values_[use.value->id()];
      if (node.opcode() == Opcode::Output) {
        readers.has_output = true;
      } else {
        readers.last_call = graph.position(node);
      }
    }
  }
}

void Liveness::note(const Node& node, const c10::IValue& value) {
  for_each_tensor(value, [&, more = values_[node.id()]](const at::Tensor& tensor) {
    if (!Buffers::is_stand_in(tensor)) return;
    Readers& readers = buffers_[storage_of(tensor)];
    readers = {std::max(readers.last_call, more.last_call), readers.has_output || more.has_output};
  });
}

bool Liveness::ends_at(const Node& value, const Node& now) const {
  return values_[value.id()].last_call == graph_.position(now);
}

bool Liveness::is_read_after(const at::Tensor& tensor, const Node& now) const {
  return readers_of(tensor).last_call > graph_.position(now);
}

bool Liveness::is_read_last_by(const at::Tensor& tensor, const Node& now) const {
  const auto [last_call, has_output] = readers_of(tensor);
  return last_call == graph_.position(now) && !has_output;
}

Liveness::Readers Liveness::readers_of(const at::Tensor& tensor) const {
  const auto found = buffers_.find(storage_of(tensor));
  return found != buffers_.end() ? found->second : Readers();
}

}  // namespace fxx::plan
