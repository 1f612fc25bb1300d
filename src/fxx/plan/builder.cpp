#include "fxx/plan/builder.h"

#include <ATen/ops/full.h>

#include <algorithm>
#include <ranges>

#include "fxx/shape/tensors.h"

namespace fxx::plan {
namespace {

/// No operator adds more terms than this.
constexpr size_t kLargestFormula = 48;

/// More would seldom be joined, and searching them would make a wide graph slow to plan.
constexpr size_t kMostOpenFusions = 32;

bool has_room(size_t terms) {
  return terms + kLargestFormula <= kernels::Elementwise::kMaxInstructions;
}

bool can_merge(const Fusion& a, const Fusion& b) {
  return a.sizes == b.sizes && a.is_double == b.is_double &&
         (!a.axis || !b.axis || a.axis == b.axis) && has_room(a.terms.size() + b.terms.size());
}

/// A fusion only moves these, so floats of the same width carry their bits.
at::Tensor as_floats(const at::Tensor& tensor) {
  Layout layout = Layout::of(tensor);
  if (layout.dtype != at::kLong && layout.dtype != at::kInt) return tensor;
  layout.dtype = layout.dtype == at::kLong ? at::kDouble : at::kFloat;
  return layout.on(tensor.storage(), tensor.storage_offset());
}

/// Lets each product fetch the first panel of the next one's weight.
void link_products(std::vector<Step>& steps) {
  kernels::Gemm* before = nullptr;
  for (Step& step : steps) {
    auto* product = std::get_if<kernels::Gemm>(&step.task);
    if (product == nullptr) continue;
    if (before != nullptr) {
      const kernels::Filter& filter = product->filter;
      const auto nibbles = product->quantization ? product->quantization->nibbles : std::nullopt;
      before->next_weight = nibbles.value_or(product->weight.place.in_bytes(filter.dtype));
      before->next_bytes =
          std::min(filter.columns, kernels::best().panel_width) * filter.column_bytes();
    }
    before = product;
  }
}

void choose_streaming(std::vector<Step>& steps) {
  int64_t bytes = 0;
  for (const Step& step : steps) {
    if (const auto* product = std::get_if<kernels::Gemm>(&step.task))
      bytes += product->filter.columns * product->filter.column_bytes();
  }
  for (Step& step : steps) {
    if (auto* product = std::get_if<kernels::Gemm>(&step.task))
      product->streams = kernels::should_stream(bytes);
  }
}

}  // namespace

Builder::Open Builder::producer(const at::Tensor& tensor) {
  if (!Buffers::is_stand_in(tensor)) return open_.end();
  const auto found = std::ranges::find_if(
      open_, [&](const Fusion& open) { return open.store_into(tensor) || open.sums_into(tensor); });
  if (found == open_.end() || found->store_into(tensor) != nullptr) return found;
  close(found);
  return open_.end();
}

void Builder::close(Open fusion) {
  drafts_.emplace_back(std::move(*fusion));
  open_.erase(fusion);
}

void Builder::close_if(c10::function_ref<bool(const Fusion&)> is_due) {
  for (auto next = open_.begin(); next != open_.end();) {
    if (const auto fusion = next++; is_due(*fusion)) close(fusion);
  }
}

void Builder::close_unread(c10::function_ref<bool(const at::Tensor&)> is_read_later) {
  close_if([&](const Fusion& fusion) {
    return std::ranges::none_of(std::views::reverse(fusion.terms), [&](const Fusion::Term& term) {
      return is_store(term.op) && is_read_later(term.tensor);
    });
  });
}

BufferId Builder::read(const at::Tensor& tensor) {
  if (const auto fusion = producer(tensor); fusion != open_.end()) close(fusion);
  return buffers.id_of(tensor);
}

kernels::BufferRef Builder::read_by(Step& step, const at::Tensor& tensor) {
  step.reads.push_back(read(tensor));
  return buffers.place_of(tensor);
}

Fusion& Builder::fuse(c10::IntArrayRef sizes, std::optional<int64_t> axis, bool is_double,
                      c10::ArrayRef<at::Tensor> inputs) {
  // A fusion has its results only in their own arrangement, and any other view must be loaded.
  for (const at::Tensor& input : inputs) {
    const auto source = producer(input);
    if (source != open_.end() && !same_view(source->store_into(input)->tensor, input))
      close(source);
  }
  Fusion joined{node, Dims(sizes), axis, is_double};
  for (const at::Tensor& input : inputs) {
    const auto source = producer(input);
    if (source == open_.end()) continue;
    Fusion on_rows{node, source->sizes, source->axis, is_double};
    if (joined.terms.empty() && !axis && sizes.equals(source->row_sizes()) &&
        can_merge(on_rows, *source))
      joined = std::move(on_rows);
    if (!can_merge(joined, *source)) {
      close(source);
      continue;
    }
    joined.append(*source);
    open_.erase(source);
  }
  if (open_.size() == kMostOpenFusions) close(std::prev(open_.end()));
  return open_.emplace_front(std::move(joined));
}

const Fusion* Builder::formula_of(const at::Tensor& tensor) {
  const auto fusion = producer(tensor);
  return fusion != open_.end() ? &*fusion : nullptr;
}

at::Tensor Builder::negated_in(const at::Tensor& tensor) {
  const Fusion* fusion = formula_of(tensor);
  if (fusion == nullptr || !same_view(fusion->store_into(tensor)->tensor, tensor)) return {};
  const Fusion::Term& value = fusion->operand(*fusion->store_into(tensor), 0, tensor.scalar_type());
  const Fusion::Term& operand = fusion->operand(value, 0, tensor.scalar_type());
  return value.op == Op::Neg && operand.op == Op::Load ? operand.tensor : at::Tensor();
}

at::Tensor Builder::widest(const at::Tensor& tensor) const {
  const auto twin = wide_twins_.find(storage_of(tensor));
  if (twin == wide_twins_.end()) return tensor;
  return Layout::of(tensor).with(at::kFloat).on(twin->second, tensor.storage_offset());
}

at::Tensor Builder::as_rounded(const at::Tensor& tensor) {
  wide_twins_.erase(storage_of(tensor));
  return tensor;
}

at::Tensor Builder::widen(const at::Tensor& tensor) {
  if (!tensor.defined() || !c10::isReducedFloatingType(tensor.scalar_type())) return tensor;
  const auto fusion = producer(tensor);
  if (fusion != open_.end() && has_room(fusion->terms.size()) &&
      wide_twins_.count(storage_of(tensor)) == 0) {
    const at::Tensor whole = fusion->store_into(tensor)->tensor;
    const at::Tensor twin = buffers.add(Layout::of(whole).with(at::kFloat));
    Formula::load(*fusion, whole, false).store(twin);
    wide_twins_.emplace(storage_of(tensor), twin.storage());
  }
  if (at::Tensor wide = widest(tensor); !wide.is_same(tensor)) return wide;
  return conform(tensor, Layout::dense(at::kFloat, tensor.sizes(), tensor.strides()));
}

at::Tensor Builder::narrow(const at::Tensor& tensor, c10::ScalarType dtype) {
  if (!tensor.defined() || !c10::isReducedFloatingType(dtype)) return tensor;
  at::Tensor result = buffers.add(Layout::of(tensor).with(dtype));
  Fusion& fusion = fuse(tensor.sizes(), std::nullopt, false, tensor);
  Formula::load(fusion, tensor, !tensor.sizes().equals(fusion.sizes)).rounded(dtype).store(result);
  if (dtype == at::kBFloat16) wide_twins_.emplace(storage_of(result), tensor.storage());
  return result;
}

void Builder::copy(const at::Tensor& from, const at::Tensor& to) {
  const at::Tensor source = as_floats(from);
  Fusion& fusion = fuse(to.sizes(), std::nullopt, source.scalar_type() == at::kDouble, source);
  Formula::load(fusion, source, !to.sizes().equals(fusion.sizes)).store(as_floats(to));
  // Only a buffer with one writer can wait in an open fusion.
  if (to.nbytes() < buffers[to].bytes) close(open_.begin());
}

void Builder::prepare_write(const at::Tensor& tensor) {
  wide_twins_.erase(storage_of(tensor));
  const auto touches = [&](const Fusion::Term& term) {
    return term.tensor.defined() && storage_of(term.tensor) == storage_of(tensor);
  };
  close_if([&](const Fusion& fusion) { return std::ranges::any_of(fusion.terms, touches); });
}

void Builder::overwrite(const at::Tensor& from, const at::Tensor& to) {
  prepare_write(to);
  copy(from, to);
}

at::Tensor Builder::conform(const at::Tensor& tensor, const Layout& layout) {
  if (layout.fits(tensor)) return layout.on(tensor.storage(), tensor.storage_offset());
  if (!Buffers::is_stand_in(tensor)) return layout.allocate().copy_(tensor);
  at::Tensor result = buffers.add(layout);
  copy(tensor, result);
  return result;
}

at::Tensor Builder::with_dense_rows(const at::Tensor& tensor) {
  if (tensor.size(-1) == 1 || tensor.stride(-1) == 1) return tensor;
  return conform(tensor, Layout::contiguous(tensor.scalar_type(), tensor.sizes()));
}

at::Tensor Builder::pad(const at::Tensor& tensor, const Dims& before, const Dims& after,
                        const c10::Scalar& value, const Layout& layout) {
  if (tensor.sizes().equals(layout.sizes)) return conform(tensor, layout);
  const at::Tensor filling = at::full({}, value, tensor.options());
  at::Tensor result = buffers.add(layout);
  at::Tensor inner = result;
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    if (before[d] > 0) copy(filling, inner.narrow(d, 0, before[d]));
    if (after[d] > 0) copy(filling, inner.narrow(d, -after[d], after[d]));
    inner = inner.narrow(d, before[d], tensor.size(d));
  }
  copy(tensor, inner);
  return result;
}

void Builder::finish(Plan& plan) {
  // Nothing reads these, but they may check positions. The output stays last.
  for (Fusion& unread : open_) drafts_.emplace(std::prev(drafts_.end()), std::move(unread));
  std::vector<bool> wanted(buffers.size());
  for (auto& draft : std::views::reverse(drafts_)) {
    const Fusion* fusion = std::get_if<Fusion>(&draft);
    std::optional<Step> step =
        fusion != nullptr ? assemble(*fusion, wanted, buffers) : std::move(std::get<Step>(draft));
    if (!step) continue;
    const bool is_wanted = fusion != nullptr || std::ranges::any_of(step->writes, [&](BufferId id) {
                             return wanted[id];
                           });
    if (!is_wanted && !std::holds_alternative<FallbackCall>(step->task)) continue;
    wanted.resize(buffers.size());
    for (const BufferId id : step->reads) wanted[id] = true;
    plan.steps.push_back(std::move(*step));
  }
  std::ranges::reverse(plan.steps);
  link_products(plan.steps);
  choose_streaming(plan.steps);
  for (size_t i = 0; i < plan.steps.size(); ++i) {
    const auto* product = std::get_if<kernels::Gemm>(&plan.steps[i].task);
    if (product != nullptr && product->quantization && product->quantization->nibbles)
      plan.quantized.push_back(i);
  }
  plan.buffers = buffers.take();
}

}  // namespace fxx::plan
