#include "fxx/passes/view_inverses.h"

#include <array>

#include "fxx/ir/refusal.h"
#include "fxx/ir/target.h"
#include "fxx/ir/words.h"
#include "fxx/shape/rule.h"
#include "fxx/shape/symbolic.h"
#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

struct Write {
  const BoundCall& view;
  const c10::IValue& result;
  int64_t item;
  const at::Tensor& value;

  std::string name() const { return view.schema().name(); }
};

at::Tensor same(const Write& write) { return write.value; }

at::Tensor reshape(const Write& write) {
  return write.value.reshape_symint(write.view.self().sym_sizes());
}

/// For a view that undoes itself.
at::Tensor again(const Write& write) {
  Stack arguments = write.view.arguments().vec();
  arguments[0] = write.value;
  return call_operator(c10::toString(write.view.schema().operator_name()), std::move(arguments))
      .toTensor();
}

at::Tensor permute(const Write& write) {
  const c10::DimVector dims = write.view["dims"].toDimVector();
  c10::DimVector back(dims.size());
  for (size_t d = 0; d < dims.size(); ++d)
    back[c10::maybe_wrap_dim(dims[d], std::ssize(dims))] = static_cast<int64_t>(d);
  return write.value.permute(back);
}

at::Tensor scatter(const Write& write) {
  Stack arguments = write.view.arguments().vec();
  arguments.insert(arguments.begin() + 1, write.value);
  return call_operator(write.name() + "_scatter", std::move(arguments)).toTensor();
}

at::Tensor unbind(const Write& write) {
  return write.view.self().select_scatter(write.value, write.view.dim("dim"), write.item);
}

at::Tensor split(const Write& write) {
  const int64_t dim = write.view.dim("dim");
  c10::SymInt start = 0;
  for (const c10::IValue& part : elements_of(write.result).slice(0, write.item))
    start += part.toTensor().sym_size(dim);
  return write.view.self().slice_scatter_symint(write.value, dim, start,
                                                start + write.value.sym_size(dim));
}

at::Tensor reinterpret(const Write& write) {
  const at::Tensor self = write.view.self();
  if (write.name() != "aten::view") {
    return call_operator(self.is_complex() ? "aten::view_as_complex" : "aten::view_as_real",
                         {write.value.contiguous()})
        .toTensor();
  }
  if (self.itemsize() == write.value.itemsize()) return write.value.view(self.scalar_type());
  // In one dimension there are no other strides that the new width would have to divide.
  const at::Tensor flat = write.value.clone(at::MemoryFormat::Contiguous).flatten();
  return flat.view(self.scalar_type()).view_symint(self.sym_sizes());
}

struct Inverse {
  at::Tensor (*apply)(const Write&);
  Words operators;
};

constexpr auto kInverses = std::to_array<Inverse>({
    {same, Words("alias detach lift_fresh to.dtype contiguous")},
    // An expanded tensor can be written to only if nothing was repeated.
    {reshape, Words("view _unsafe_view _reshape_alias reshape squeeze squeeze.dim squeeze.dims "
                    "unsqueeze expand")},
    {again, Words("t transpose.int _conj _neg_view")},
    {permute, Words("permute")},
    {scatter, Words("select.int slice.Tensor diagonal")},
    {unbind, Words("unbind.int")},
    {split, Words("split.Tensor split_with_sizes unsafe_split.Tensor unsafe_split_with_sizes chunk "
                  "unsafe_chunk")},
    {reinterpret, Words("view.dtype view_as_real view_as_complex")},
});

}  // namespace

at::Tensor write_through(const Operator& op, const Stack& arguments, const c10::IValue& result,
                         std::optional<int64_t> item, const at::Tensor& value) {
  const std::string name = c10::toString(op.schema().operator_name());
  for (const auto& [apply, operators] : kInverses) {
    if (name.starts_with("aten::") && operators.contains(name.substr(name.find("::") + 2)))
      return apply({BoundCall(op.schema(), arguments), result, item.value_or(0), value});
  }
  refuse(Reason::NotFunctional, "a write to the result of " + op.path());
}

at::Tensor fit_for_view_as(const at::Tensor& tensor, at::ScalarType dtype) {
  if (tensor.dim() == 0 || tensor.itemsize() == c10::elementSize(dtype) ||
      known(tensor.sym_size(-1).sym_ne(1)))
    return tensor;
  return tensor.unsqueeze(-1).view_symint(tensor.sym_sizes());
}

}  // namespace fxx
