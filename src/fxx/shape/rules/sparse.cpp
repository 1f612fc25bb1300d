// Calls that take or give sparse or MKL-DNN tensors. Their fakes never reach a kernel. Conversions
// and the parts of such a tensor have rules, and the rest is tried on tensors with no elements.
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/flat_hash_map.h>

#include <array>
#include <ranges>

#include "fxx/ir/refusal.h"
#include "fxx/ops/traits.h"
#include "fxx/shape/rule.h"
#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

Results converted(const BoundCall& call, Format format) {
  const at::Tensor& self = call.self();
  const Sizes sizes(self.sym_sizes());
  const auto dtype = call.get<c10::ScalarType>("dtype").value_or(self.scalar_type());
  Sizes strides = format.is_strided() ? dense_strides(sizes) : Sizes(sizes.size(), 0);
  return {make_fake({sizes, std::move(strides), 0, dtype, self.device(), false, format})};
}

template <c10::Layout kLayout>
Results to_layout(const BoundCall& call) {
  Format format = Format::of(call.self());
  const c10::Layout from =
      std::exchange(format.layout, call.get<c10::Layout>("layout").value_or(kLayout));
  if (format.layout == c10::kStrided || format.layout == c10::kMkldnn)
    return converted(call, {format.layout});
  if (format.layout == c10::kSparse) format.index_dtype = c10::kLong;
  if (format.layout != c10::kSparseBsr && format.layout != c10::kSparseBsc) format.block = {};
  const Sizes block = call.sizes("blocksize");
  for (size_t d = 0; d < std::min<size_t>(block.size(), 2); ++d)
    format.block[d] = static_cast<int32_t>(block[d].expect_int());
  if (from == c10::kStrided) {
    const int64_t rank = call.self().dim();
    const int64_t sparse_dims = call.get<int64_t>("sparse_dim").value_or(rank);
    format.dense_dims =
        static_cast<int8_t>(call.get<int64_t>("dense_dim").value_or(rank - sparse_dims));
  }
  return converted(call, format);
}

/// The sizes of a sparse tensor's indices and values are made of these.
struct Parts {
  explicit Parts(const at::Tensor& tensor)
      : format(Format::of(tensor)),
        sparse(tensor.sym_sizes().slice(0, tensor.dim() - format.dense_dims)),
        dense(tensor.sym_sizes().slice(sparse.size())) {
    TORCH_CHECK(format.layout != c10::kMkldnn, "an MKL-DNN tensor has no indices or values");
    if (format.layout != c10::kSparse) leading = Sizes(sparse.slice(0, sparse.size() - 2));
  }

  Sizes with(const c10::SymInt& size) const {
    Sizes sizes = leading;
    sizes.push_back(size);
    return sizes;
  }

  Format format;
  c10::SymIntArrayRef sparse;
  c10::SymIntArrayRef dense;
  Sizes leading;  ///< The batch of a compressed layout.
};

c10::SymInt stored_count() { return Inference::current()->unknown_size({.low = 0}); }

Results values(const BoundCall& call) {
  const Parts parts(call.self());
  Sizes sizes = parts.with(stored_count());
  if (parts.format.block[0] > 0) sizes.append({parts.format.block[0], parts.format.block[1]});
  sizes.append(parts.dense.begin(), parts.dense.end());
  return {fresh(call.self(), sizes)};
}

Results coordinates(const BoundCall& call) {
  const Parts parts(call.self());
  return {fresh(call.self(), {std::ssize(parts.sparse), stored_count()}, c10::kLong)};
}

/// The indices along the rows or the columns, of which a layout compresses one.
template <size_t kAxis, bool kIsCompressed>
Results indices(const BoundCall& call) {
  const Parts parts(call.self());
  TORCH_CHECK(parts.format.layout != c10::kSparse, call.schema().name(), " of a COO tensor");
  const c10::SymInt lines =
      parts.sparse[parts.leading.size() + kAxis] / std::max(parts.format.block[kAxis], 1);
  return {fresh(call.self(), parts.with(kIsCompressed ? lines + 1 : stored_count()),
                parts.format.index_dtype)};
}

Results sparse_rank(const BoundCall& call) {
  const Parts parts(call.self());
  return {std::ssize(parts.sparse) - std::ssize(parts.leading)};
}

Results dense_rank(const BoundCall& call) { return {std::ssize(Parts(call.self()).dense)}; }

Results tried(const BoundCall& call) {
  const auto& [name, overload] = call.schema().operator_name();
  const Operator& op =
      Operator::of(c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str()));
  for (const size_t i : written_arguments(op, call.arguments())) {
    if (any_tensor_in(call.arguments()[i], is_formatted))
      refuse(Reason::UnsupportedCall, "a write to a sparse tensor");
  }
  const Stack results = run_trial(op.handle(), call.arguments());
  const bool ignores_data = has_trait(op, Trait::AsksType) || has_trait(op, Trait::AsksSize);
  if (!ignores_data && std::ranges::any_of(results, &c10::IValue::isScalar))
    refuse(Reason::NoShapeRule, op.path());
  if (op.handle().hasTag(at::Tag::dynamic_output_shape)) refuse(Reason::SizeFromData, op.path());
  return {results.begin(), results.end()};
}

/// These serve only if their first argument is not strided.
constexpr auto kReaders = std::to_array<RuleEntry>({
    {to_layout<c10::kStrided>, "to_dense _to_dense"},
    {sparse_rank, "sparse_dim _dimI"},
    {dense_rank, "dense_dim _dimV"},
    {values, "values _values values_copy _values_copy"},
    {coordinates, "indices _indices indices_copy _indices_copy"},
    {indices<0, true>, "crow_indices crow_indices_copy"},
    {indices<1, true>, "ccol_indices ccol_indices_copy"},
    {indices<0, false>, "row_indices row_indices_copy"},
    {indices<1, false>, "col_indices col_indices_copy"},
});

constexpr auto kMakers = std::to_array<RuleEntry>({
    {to_layout<c10::kSparse>, "to_sparse _to_sparse to_sparse.sparse_dim _to_sparse.sparse_dim"},
    {to_layout<c10::kSparseCsr>, "to_sparse_csr _to_sparse_csr"},
    {to_layout<c10::kSparseCsc>, "to_sparse_csc _to_sparse_csc"},
    {to_layout<c10::kSparseBsr>, "to_sparse_bsr _to_sparse_bsr"},
    {to_layout<c10::kSparseBsc>, "to_sparse_bsc _to_sparse_bsc"},
    {to_layout<c10::kMkldnn>, "to_mkldnn"},
    // A constructor that is not given sizes takes them from the data, so it is not among these.
    {tried,
     "gather_backward _gather_sparse_backward sparse_coo_tensor.size "
     "sparse_coo_tensor.indices_size _sparse_coo_tensor_unsafe _sparse_coo_tensor_with_dims "
     "_sparse_coo_tensor_with_dims_and_tensors sparse_compressed_tensor.comp_plain_value_size "
     "sparse_csr_tensor.crow_col_value_size sparse_csc_tensor.ccol_row_value_size "
     "sparse_bsr_tensor.crow_col_value_size sparse_bsc_tensor.ccol_row_value_size "
     "_sparse_compressed_tensor_unsafe _sparse_csr_tensor_unsafe _sparse_csc_tensor_unsafe "
     "_sparse_bsr_tensor_unsafe _sparse_bsc_tensor_unsafe"},
});

auto by_operator(Rules table) {
  ska::flat_hash_map<const Operator*, Rule> rules;
  for (const auto& [rule, operators] : table) {
    for (const auto& name : std::views::split(operators, ' '))
      rules.emplace(&Operator::named("aten::" + std::string(name.begin(), name.end())), rule);
  }
  return rules;
}

}  // namespace

Rule find_sparse_rule(const Operator& op, c10::ArrayRef<c10::IValue> arguments) {
  static const auto makers = by_operator(kMakers);
  static const auto readers = by_operator(kReaders);
  if (const auto found = makers.find(&op); found != makers.end()) return found->second;
  if (!any_tensor_in(arguments, is_formatted)) return nullptr;
  // A trial would run a custom operator's real body.
  if (!op.path().starts_with("aten."))
    refuse(Reason::UnsupportedTensor, "a sparse argument of " + op.path());
  const auto found = readers.find(&op);
  return found != readers.end() ? found->second : tried;
}

}  // namespace fxx
