#include "fxx/api/fakes.h"

#include <algorithm>

#include "fxx/shape/fake_tensor.h"
#include "fxx/shape/symbolic.h"
#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

bool describes(const TensorSpec& spec, const at::Tensor& tensor) {
  const auto same = [](const c10::SymInt& a, const c10::SymInt& b) { return known(a.sym_eq(b)); };
  return spec.dtype == tensor.scalar_type() &&
         std::ranges::equal(spec.sizes, tensor.sym_sizes(), same) &&
         std::ranges::equal(spec.strides, tensor.sym_strides(), same) &&
         same(spec.storage_offset, tensor.sym_storage_offset());
}

}  // namespace

void Fakes::add(const at::Tensor& tensor, const Recorder& recorder) {
  Node* node = recorder.node_of(tensor);
  if (node == nullptr) return;
  // A spec does not tell a conjugate from its original.
  by_storage_[storage_of(tensor)].push_back({decltype(Fake::tensor)(tensor.getIntrusivePtr()),
                                             tensor.storage().getWeakStorageImpl(), node,
                                             !tensor.is_conj() && !tensor.is_neg()});
}

void Fakes::forget_views_of(const at::Tensor& tensor) {
  for (Fake& fake : by_storage_[storage_of(tensor)]) fake.is_described = false;
}

void Fakes::adopt(const at::Tensor& tensor, Recorder& recorder) {
  static const Operator& detach = Operator::named("aten::detach");
  if (!is_fake(tensor) || recorder.node_of(tensor) || tensor.is_conj() || tensor.is_neg()) return;
  for (const Fake& fake : by_storage_[storage_of(tensor)]) {
    if (!fake.is_described || !describes(*fake.node->value.tensor(), tensor)) continue;
    recorder.record_node(&detach, {fake.node}, tensor);
    return add(tensor, recorder);
  }
}

std::vector<std::pair<at::Tensor, Node*>> Fakes::alive() const {
  std::vector<std::pair<at::Tensor, Node*>> alive;
  for (const auto& [storage, fakes] : by_storage_) {
    for (const Fake& fake : fakes) {
      if (!fake.tensor.expired()) alive.emplace_back(fake.tensor.lock(), fake.node);
    }
  }
  return alive;
}

}  // namespace fxx
