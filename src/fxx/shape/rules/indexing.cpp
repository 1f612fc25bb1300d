// Operators that pick, place or join elements, including those whose size only the data decides.
#include <array>

#include "fxx/ir/refusal.h"
#include "fxx/shape/rule.h"

namespace fxx {
namespace {

c10::SymInt unknown_size() { return Inference::current()->unknown_size(); }

Results cat(const BoundCall& call) {
  std::vector<at::Tensor> parts = call["tensors"].toTensorVector();
  TORCH_CHECK_VALUE(!parts.empty(), "torch.cat(): expected a non-empty list of Tensors");
  const at::Tensor first = parts.front();
  c10::ScalarType dtype = first.scalar_type();
  c10::MemoryFormat format = suggested_format(first);
  for (const at::Tensor& part : parts) {
    TORCH_CHECK(part.dim() > 0, "zero-dimensional tensor cannot be concatenated");
    dtype = c10::promoteTypes(dtype, part.scalar_type());
    if (suggested_format(part) != format) format = c10::MemoryFormat::Contiguous;
  }
  // An empty vector may stand among tensors of any shape.
  std::erase_if(parts,
                [](auto& part) { return part.dim() == 1 && known(part.sym_size(0).sym_eq(0)); });
  if (parts.empty()) return {fresh(first, {0}, dtype)};

  const int64_t dim = c10::maybe_wrap_dim(call["dim"].toInt(), parts[0].dim());
  Sizes sizes(parts[0].sym_sizes());
  sizes[dim] = 0;
  for (const at::Tensor& part : parts) {
    TORCH_CHECK(part.dim() == parts[0].dim(), "Tensors must have same number of dimensions: got ",
                parts[0].dim(), " and ", part.dim());
    for (int64_t d = 0; d < part.dim(); ++d) {
      TORCH_CHECK(d == dim || expect(sizes[d].sym_eq(part.sym_size(d))),
                  "Sizes of tensors must match except in dimension ", dim, ". Expected size ",
                  sizes[d], " but got size ", part.sym_size(d));
    }
    sizes[dim] += part.sym_size(dim);
  }
  return {fresh(parts[0], sizes, dtype, format)};
}

/// One index tensor, or nothing, for each dimension. A mask becomes the coordinates of its hits.
std::vector<at::Tensor> expand_indices(const at::Tensor& self, const c10::IValue& indices) {
  std::vector<at::Tensor> expanded;
  for (const c10::IValue& entry : indices.toListRef()) {
    const at::Tensor index = entry.isNone() ? at::Tensor() : entry.toTensor();
    if (index.defined() &&
        (index.scalar_type() == c10::kBool || index.scalar_type() == c10::kByte)) {
      expanded.insert(expanded.end(), index.dim(), fresh(index, {unknown_size()}, c10::kLong));
      continue;
    }
    TORCH_CHECK_INDEX(
        !index.defined() || index.scalar_type() == c10::kLong || index.scalar_type() == c10::kInt,
        "tensors used as indices must be long, int, byte or bool tensors");
    expanded.push_back(index);
  }
  TORCH_CHECK_INDEX(std::ssize(expanded) <= self.dim(), "too many indices for tensor of dimension ",
                    self.dim());
  expanded.resize(self.dim());
  return expanded;
}

Results index(const BoundCall& call) {
  const at::Tensor& self = call.self();
  const std::vector<at::Tensor> indices = expand_indices(self, call["indices"]);
  Sizes picked;
  Sizes sizes;
  Sizes strides;
  size_t place = 0;  // Of the picked dimensions: where the indices stand if they are adjacent.
  size_t runs = 0;
  for (size_t d = 0; d < indices.size(); ++d) {
    if (!indices[d].defined()) {
      sizes.push_back(self.sym_sizes()[d]);
      strides.push_back(self.sym_strides()[d]);
      continue;
    }
    picked = broadcast(picked, indices[d].sym_sizes());
    if (d == 0 || !indices[d - 1].defined()) place = ++runs == 1 ? d : 0;
  }
  const size_t trailing = sizes.size() - place;
  sizes.insert(sizes.begin() + place, picked.begin(), picked.end());
  strides.insert(strides.begin() + place, picked.size(), 0);

  // The result is laid out as for an elementwise operator on the source and the indices.
  std::vector<at::Tensor> operands = {fake_view(self, sizes, strides, 0)};
  for (const at::Tensor& one : indices) {
    if (!one.defined()) continue;
    Sizes own_sizes(one.sym_sizes());
    Sizes own_strides(one.sym_strides());
    // The kernel pads each index with dimensions of size 1, whose strides take part in the order.
    if (one.dim() == std::ssize(picked) && one.dim() > 0) {
      own_strides.insert(own_strides.begin(), place, own_strides.front() * own_sizes.front());
      own_sizes.insert(own_sizes.begin(), place, 1);
    }
    own_strides.append(trailing, one.dim() > 0 ? one.sym_strides().back() : 1);
    own_sizes.append(trailing, 1);
    operands.push_back(fake_view(one, own_sizes, own_strides, 0));
  }
  return {fresh_strided(self, sizes, elementwise_strides(sizes, operands))};
}

Results index_select(const BoundCall& call) {
  Sizes sizes(call.self().sym_sizes());
  if (!sizes.empty()) sizes[call.dim("dim")] = call.tensor("index").sym_numel();
  return {fresh(call.self(), sizes)};
}

Results gather(const BoundCall& call) {
  return {fresh(call.self(), call.tensor("index").sym_sizes())};
}

Results rearrange(const BoundCall& call) { return {fresh(call.self(), call.self().sym_sizes())}; }

/// Along dimensions it is a `cat` of two slices, and has the layout of that.
Results roll(const BoundCall& call) {
  const at::Tensor& self = call.self();
  if (call.sizes("dims").empty()) return rearrange(call);
  return {fresh(self, self.sym_sizes(), std::nullopt, suggested_format(self))};
}

Results search(const BoundCall& call) {
  const at::Tensor& values = call.tensor("self");
  return {fresh(values, values.sym_sizes(), call.flag("out_int32") ? c10::kInt : c10::kLong)};
}

Results one_hot(const BoundCall& call) {
  Sizes sizes(call.self().sym_sizes());
  const c10::SymInt classes = call["num_classes"].toSymInt();
  sizes.push_back(known(classes.sym_eq(-1)) ? unknown_size() : classes);
  return {fresh(call.self(), sizes)};
}

Results item(const BoundCall& call) {
  const c10::ScalarType dtype = call.self().scalar_type();
  if (c10::isComplexType(dtype)) refuse(Reason::UnsupportedCall, "item() of a complex tensor");
  NumberKind kind = c10::isFloatingType(dtype) ? NumberKind::Float : NumberKind::Int;
  if (dtype == c10::kBool) kind = NumberKind::Bool;
  return {Inference::current()->unknown_number(kind)};
}

Results nonzero(const BoundCall& call) {
  const c10::SymInt hits = unknown_size();
  return {fresh_strided(call.self(), {hits, call.self().dim()}, {1, hits}, c10::kLong)};
}

Results selection(const BoundCall& call) {
  const std::optional<c10::SymInt> stated = call.get<c10::SymInt>("output_size");
  return {fresh(call.self(), {stated ? *stated : unknown_size()})};
}

/// Of elements, of whole slices, or of neighbours. What was not asked for has no size to rely on:
/// asking for the counts makes the kernel compute the inverse too, which Python then drops.
Results unique(const BoundCall& call) {
  const at::Tensor& self = call.self();
  const c10::SymInt count = unknown_size();
  Sizes sizes = {count};
  Sizes inverse(self.sym_sizes());
  if (!call["dim"].isNone()) {
    TORCH_CHECK_INDEX(self.dim() > 0, "a tensor without dimensions has no slices");
    sizes = Sizes(self.sym_sizes());
    inverse = {std::exchange(sizes[call.dim("dim")], count)};
  }
  const auto unasked = [&] {
    return call.schema().name() == "aten::_unique2" ? 0 : unknown_size();
  };
  Results results = {
      fresh(self, sizes),
      fresh(self, call.flag("return_inverse") ? inverse : Sizes{unknown_size()}, c10::kLong),
      fresh(self, {call.flag("return_counts") ? count : unasked()}, c10::kLong)};
  results.resize(call.schema().returns().size());
  return results;
}

/// The first two dimensions of padded sequences become one, which holds only their elements.
Results pack(const BoundCall& call) {
  TORCH_CHECK(call.self().dim() >= 2, "padded sequences have at least two dimensions");
  Sizes sizes(call.self().sym_sizes().slice(1));
  const std::optional<c10::SymInt> stated = call.get<c10::SymInt>("total_L");
  sizes[0] = stated ? *stated : unknown_size();
  Results results = {fresh(call.self(), sizes)};
  if (call.schema().returns().size() == 2)
    results.emplace_back(fresh(call.tensor("lengths"), {unknown_size()}));
  return results;
}

Results bincount(const BoundCall& call) {
  const std::optional<at::Tensor> weights = call.get<at::Tensor>("weights");
  const bool is_weighted = weights && weights->defined();
  const c10::ScalarType sums =
      is_weighted && weights->scalar_type() == c10::kFloat ? c10::kFloat : c10::kDouble;
  return {fresh(call.self(), {unknown_size()}, is_weighted ? sums : c10::kLong)};
}

constexpr auto kIndexingRules = std::to_array<RuleEntry>({
    {cat, "cat"},
    {index, "index.Tensor _unsafe_index.Tensor"},
    {index_select, "index_select"},
    {gather, "gather take"},
    {rearrange,
     "tril triu scatter.src scatter.value scatter_add scatter_reduce.two index_add index_copy"},
    {roll, "roll"},
    {search, "searchsorted.Tensor bucketize.Tensor"},
    {one_hot, "one_hot"},
    {item, "_local_scalar_dense"},
    {nonzero, "nonzero"},
    {selection, "masked_select repeat_interleave.Tensor"},
    {unique, "_unique _unique2 unique_dim unique_consecutive unique_dim_consecutive"},
    {pack, "_pack_padded_sequence _padded_dense_to_jagged_forward"},
    {bincount, "bincount"},
});

}  // namespace

Rules indexing_rules() { return kIndexingRules; }

}  // namespace fxx
