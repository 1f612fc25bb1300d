// Operators whose result shares the storage of their input.
#include <ATen/InferSize.h>
#include <ATen/TensorUtils.h>
#include <ATen/WrapDimUtilsMulti.h>

#include <array>

#include "fxx/ir/refusal.h"
#include "fxx/shape/infer.h"
#include "fxx/shape/rule.h"

namespace fxx {
namespace {

/// The geometry of a view under construction.
struct View {
  explicit View(const at::Tensor& base)
      : base(base),
        sizes(base.sym_sizes()),
        strides(base.sym_strides()),
        offset(base.sym_storage_offset()) {}

  void drop(int64_t d) {
    sizes.erase(sizes.begin() + d);
    strides.erase(strides.begin() + d);
  }

  void swap(int64_t a, int64_t b) {
    if (a == b) return;
    std::swap(sizes[a], sizes[b]);
    std::swap(strides[a], strides[b]);
  }

  /// A symbolic offset would make a tensor of known sizes symbolic, and most kernels reject those.
  /// So the offset is then left as it is, and the export layer refuses to reveal it.
  void skip(const c10::SymInt& elements) {
    if (!elements.is_symbolic()) offset += elements;
  }

  at::Tensor tensor() const { return fake_view(base, sizes, strides, offset); }
  Results done() const { return {tensor()}; }

  at::Tensor base;
  Sizes sizes;
  Sizes strides;
  c10::SymInt offset;
};

Results alias(const BoundCall& call) { return View(call.self()).done(); }

Results as_strided(const BoundCall& call) {
  View view(call.self());
  view.sizes = call.sizes("size");
  view.strides = call.sizes("stride");
  TORCH_CHECK(view.sizes.size() == view.strides.size(), "mismatch in length of strides and shape");
  view.offset = call.get<c10::SymInt>("storage_offset").value_or(view.offset);
  return view.done();
}

/// The real kernel checks the bounds. A storage of symbolic size has none here.
Results as_strided_in_place(const BoundCall& call) {
  const at::Tensor view = as_strided(call).front().toTensor();
  call.self().unsafeGetTensorImpl()->set_sizes_and_strides(view.sym_sizes(), view.sym_strides(),
                                                           view.sym_storage_offset());
  return {call.self()};
}

Results reshape(const BoundCall& call) {
  View view(call.self());
  const Sizes sizes = at::infer_size_dv(call.sizes("size"), view.base.sym_numel());
  // ATen's loop asks which sizes are 1, which has no answer for one such as `min(n, 1)`.
  const bool is_dense = has_symbolic_shape(view.base) &&
                        std::ranges::equal(view.strides, dense_strides(view.sizes),
                                           [](auto& a, auto& b) { return known(a.sym_eq(b)); });
  std::optional<Sizes> strides =
      is_dense ? dense_strides(sizes) : at::detail::computeStride(view.sizes, view.strides, sizes);
  TORCH_CHECK(strides,
              "view size is not compatible with input tensor's size and stride (at least one "
              "dimension spans across two contiguous subspaces). Use .reshape(...) instead.");
  view.sizes = sizes;
  view.strides = std::move(*strides);
  return view.done();
}

Results transpose(const BoundCall& call) {
  View view(call.self());
  view.swap(call.dim("dim0"), call.dim("dim1"));
  return view.done();
}

Results transpose_matrix(const BoundCall& call) {
  View view(call.self());
  TORCH_CHECK(view.sizes.size() <= 2, "t() expects a tensor with <= 2 dimensions, but self is ",
              view.sizes.size(), "D");
  view.swap(0, view.sizes.size() == 2 ? 1 : 0);
  return view.done();
}

Results permute(const BoundCall& call) {
  View view(call.self());
  const c10::DimVector dims = call["dims"].toDimVector();
  TORCH_CHECK(dims.size() == view.sizes.size(), "permute: got ", dims.size(),
              " dimensions for a tensor that has ", view.sizes.size());
  at::dim_list_to_bitset(dims, dims.size());  // Rejects repeats.
  for (size_t d = 0; d < dims.size(); ++d) {
    view.sizes[d] = view.base.sym_size(dims[d]);
    view.strides[d] = view.base.sym_stride(dims[d]);
  }
  return view.done();
}

Results expand(const BoundCall& call) {
  View view(call.self());
  const Sizes wanted = call.sizes("size");
  TORCH_CHECK(wanted.size() >= view.sizes.size(), "expand: got ", wanted.size(),
              " sizes for a tensor that has ", view.sizes.size(), " dimensions");
  const size_t added = wanted.size() - view.sizes.size();
  view.sizes.insert(view.sizes.begin(), added, 1);
  view.strides.insert(view.strides.begin(), added, 0);
  for (size_t d = wanted.size(); d-- > 0;) {
    if (d < added && view.base.dim() > 0) view.strides[d] = view.sizes[d + 1] * view.strides[d + 1];
    if (d >= added && known(wanted[d].sym_eq(-1))) continue;
    TORCH_CHECK(expect(wanted[d].sym_ge(0)), "expand: the size ", wanted[d], " is not allowed");
    if (known(wanted[d].sym_eq(view.sizes[d]))) continue;
    TORCH_CHECK(known(view.sizes[d].sym_eq(1)) || expect(view.sizes[d].sym_eq(wanted[d])) ||
                    decided(view.sizes[d].sym_eq(1)),
                "The expanded size of the tensor (", wanted[d], ") must match the existing size (",
                view.sizes[d], ") at non-singleton dimension ", d);
    if (known(view.sizes[d].sym_eq(1))) view.strides[d] = 0;
    view.sizes[d] = wanted[d];
  }
  return view.done();
}

Results squeeze(const BoundCall& call) {
  View view(call.self());
  const c10::IValue& dim = call["dim"];
  std::bitset<at::dim_bitset_size> chosen;
  if (dim.isNone()) chosen.set();
  if (dim.isInt()) chosen.set(call.dim("dim"));
  if (dim.isList()) chosen = at::dim_list_to_bitset(dim.toDimVector(), view.sizes.size());
  for (int64_t d = view.base.dim(); d-- > 0;) {
    if (chosen.test(d) && decided(view.sizes[d].sym_eq(1))) view.drop(d);
  }
  return view.done();
}

Results unsqueeze(const BoundCall& call) {
  View view(call.self());
  const int64_t rank = view.base.dim();
  const int64_t d = c10::maybe_wrap_dim(call["dim"].toInt(), rank + 1);
  const c10::SymInt stride = d == rank ? 1 : view.sizes[d] * view.strides[d];
  view.sizes.insert(view.sizes.begin() + d, 1);
  view.strides.insert(view.strides.begin() + d, stride);
  return view.done();
}

Results select(const BoundCall& call) {
  View view(call.self());
  TORCH_CHECK_INDEX(view.base.dim() > 0, "select() cannot be applied to a 0-dim tensor.");
  const int64_t d = call.dim("dim");
  const c10::SymInt index = call["index"].toSymInt();
  const c10::SymInt& size = view.sizes[d];
  TORCH_CHECK_INDEX(!known(index.sym_ge(size)) && !known(index.sym_lt(-size)), "select(): index ",
                    index, " out of range for tensor of size ", view.base.sym_sizes(),
                    " at dimension ", d);
  view.skip((known(index.sym_lt(0)) ? index + size : index) * view.strides[d]);
  view.drop(d);
  return view.done();
}

/// A bound of a slice, counted from the front. Nothing if only the data can tell its sign.
std::optional<c10::SymInt> position(const c10::SymInt& bound, const c10::SymInt& size) {
  if (known(bound.sym_eq(std::numeric_limits<int64_t>::max()))) return size;
  const c10::SymBool negative = bound.sym_lt(0);
  if (!negative.maybe_as_bool() && !expr_of(bound)->example) return std::nullopt;
  return decided(negative) ? (bound + size).max(0) : bound;
}

Results slice(const BoundCall& call) {
  View view(call.self());
  TORCH_CHECK_INDEX(view.base.dim() > 0, "slice() cannot be applied to a 0-dim tensor.");
  const int64_t d = call.dim("dim");
  const c10::SymInt step = call["step"].toSymInt();
  TORCH_CHECK(expect(step.sym_gt(0)), "slice step must be positive");
  c10::SymInt& size = view.sizes[d];
  const auto start = position(call.get<c10::SymInt>("start").value_or(0), size);
  const auto end = position(call.get<c10::SymInt>("end").value_or(size), size);
  if (start && end) {
    const c10::SymInt span = (end->min(size) - *start).max(0);
    view.skip((size.is_symbolic() ? *start : start->min(size)) * view.strides[d]);
    size = known(step.sym_eq(1)) || known(span.sym_eq(0)) ? span : (span - 1) / step + 1;
  } else {
    size = Inference::current()->unknown_size();
  }
  view.strides[d] *= step;
  return view.done();
}

Results unbind(const BoundCall& call) {
  View view(call.self());
  TORCH_CHECK_INDEX(view.base.dim() > 0, "unbind() cannot be applied to a 0-dim tensor.");
  const int64_t d = call.dim("dim");
  const int64_t count = fixed(view.sizes[d]);
  view.drop(d);
  c10::List<at::Tensor> slices;
  for (int64_t i = 0; i < count; ++i) {
    slices.push_back(view.tensor());
    view.skip(view.base.sym_stride(d));
  }
  return {slices};
}

Results split_into(const BoundCall& call, const Sizes& parts_sizes) {
  View view(call.self());
  TORCH_CHECK(view.base.dim() > 0, "split expects at least a 1-dimensional tensor");
  const int64_t d = call.dim("dim");
  c10::SymInt total = 0;
  c10::List<at::Tensor> parts;
  for (const c10::SymInt& size : parts_sizes) {
    TORCH_CHECK(expect(size.sym_ge(0)), "split expects sizes that are not negative, but got ",
                size);
    view.sizes[d] = size;
    parts.push_back(view.tensor());
    view.skip(size * view.strides[d]);
    total += size;
  }
  TORCH_CHECK(expect(total.sym_eq(view.base.sym_size(d))),
              "split expects sizes that sum exactly to ", view.base.sym_size(d),
              ", but they sum to ", total);
  return {parts};
}

Results split_at_tensor(const BoundCall& call) {
  const at::Tensor& indices = call.tensor("tensor_indices_or_sections");
  if (indices.dim() != 1) refuse(Reason::SizeFromData, "the number of parts of tensor_split");
  View view(call.self());
  c10::List<at::Tensor> parts;
  for (int64_t i = fixed(indices.sym_size(0)); i >= 0; --i) {
    view.sizes[call.dim("dim")] = Inference::current()->unknown_size();
    parts.push_back(view.tensor());
  }
  return {parts};
}

Results split_with_sizes(const BoundCall& call) {
  return split_into(call, call.sizes("split_sizes"));
}

/// The number of parts is part of the graph, so it is fixed, but their sizes are not.
Results split(const BoundCall& call) {
  TORCH_CHECK(call.self().dim() > 0, "split expects at least a 1-dimensional tensor");
  const c10::SymInt whole = call.self().sym_size(call.dim("dim"));
  const std::optional<int64_t> chunks = call.get<int64_t>("chunks");
  TORCH_CHECK(chunks.value_or(1) > 0, "chunk expects `chunks` to be greater than 0");
  const c10::SymInt size = chunks ? (whole + *chunks - 1) / *chunks : call["split_size"].toSymInt();
  if (known(whole.sym_eq(0)) || !expect(size.sym_gt(0))) {
    TORCH_CHECK(expect(whole.sym_eq(0)), "split expects a positive size, but got ", size);
    return split_into(call, Sizes(chunks.value_or(1), 0));
  }
  Sizes sizes(std::max<int64_t>(fixed((whole + size - 1) / size), 1), size);
  sizes.back() = whole - size * (std::ssize(sizes) - 1);
  return split_into(call, sizes);
}

Results diagonal(const BoundCall& call) {
  View view(call.self());
  const int64_t rows = call.dim("dim1");
  const int64_t columns = call.dim("dim2");
  TORCH_CHECK(rows != columns, "diagonal dimensions cannot be identical ", rows, ", ", columns);
  const int64_t down = std::max<int64_t>(-call["offset"].toInt(), 0);
  const int64_t right = std::max<int64_t>(call["offset"].toInt(), 0);
  const c10::SymInt length = (view.sizes[rows] - down).min(view.sizes[columns] - right).max(0);
  if (!known(length.sym_eq(0)))
    view.skip(view.strides[rows] * down + view.strides[columns] * right);
  view.sizes.push_back(length);
  view.strides.push_back(view.strides[rows] + view.strides[columns]);
  view.drop(std::max(rows, columns));
  view.drop(std::min(rows, columns));
  return view.done();
}

Results unfold(const BoundCall& call) {
  View view(call.self());
  const int64_t d = call.dim("dimension");
  const int64_t window = call["size"].toInt();
  const int64_t step = call["step"].toInt();
  const bool scalar = view.sizes.empty();
  TORCH_CHECK(step > 0 && window >= 0 && expect((scalar ? 1 : view.sizes[d]).sym_ge(window)),
              "unfold: a window of ", window, " with step ", step, " does not fit dimension ", d);
  view.sizes.emplace_back(window);
  view.strides.push_back(scalar ? 1 : c10::SymInt(view.strides[d]));
  if (!scalar) {
    view.sizes[d] = (view.sizes[d] - window) / step + 1;
    view.strides[d] *= step;
  }
  return view.done();
}

Results set_storage(const BoundCall& call) {
  const Sizes sizes = call.sizes("size");
  const Sizes strides = call.sizes("stride");
  c10::TensorImpl& self = *call.self().unsafeGetTensorImpl();
  self.set_storage_keep_dtype(call["source"].toStorage());
  self.set_sizes_and_strides(sizes, strides.empty() ? dense_strides(sizes) : strides,
                             call["storage_offset"].toSymInt());
  return {call.self()};
}

constexpr auto kViewRules = std::to_array<RuleEntry>({
    {alias, "alias detach"},
    {as_strided, "as_strided _reshape_alias"},
    {as_strided_in_place, "as_strided_"},
    {set_storage, "set_.source_Storage_storage_offset"},
    {reshape, "view _unsafe_view"},
    {transpose, "transpose.int"},
    {transpose_matrix, "t"},
    {permute, "permute"},
    {expand, "expand"},
    {squeeze, "squeeze squeeze.dim squeeze.dims"},
    {unsqueeze, "unsqueeze"},
    {select, "select.int"},
    {slice, "slice.Tensor"},
    {unbind, "unbind.int"},
    {split_at_tensor, "tensor_split.tensor_indices_or_sections"},
    {split_with_sizes, "split_with_sizes"},
    {split, "split.Tensor unsafe_split.Tensor chunk unsafe_chunk"},
    {diagonal, "diagonal"},
    {unfold, "unfold"},
});

}  // namespace

Rules view_rules() { return kViewRules; }

}  // namespace fxx
