#include "fxx/plan/weights.h"

namespace fxx::plan {

at::Tensor Weights::derived(std::string form, std::vector<at::Tensor> sources,
                            c10::function_ref<at::Tensor()> make) {
  std::vector<int64_t> identity;
  for (const at::Tensor& source : sources) {
    identity.push_back(source.defined() ? source.dim() : -1);
    if (!source.defined()) continue;
    identity.push_back(reinterpret_cast<intptr_t>(source.const_data_ptr()));
    for (const c10::IntArrayRef numbers : {source.sizes(), source.strides()})
      identity.insert(identity.end(), numbers.begin(), numbers.end());
  }
  Entry& entry = entries_[{std::move(form), std::move(identity)}];
  if (!entry.tensor.defined()) entry = {make(), std::move(sources)};
  return entry.tensor;
}

void Weights::trim() {
  std::erase_if(entries_, [](const auto& item) {
    const at::Tensor& tensor = item.second.tensor;
    return !tensor.defined() ||
           (tensor.use_count() == 1 && (!tensor.has_storage() || tensor.storage().unique()));
  });
}

}  // namespace fxx::plan
