#include "fxx/interpreter/input_check.h"

#include <ATen/core/Tensor.h>

#include "fxx/ir/print.h"
#include "fxx/shape/fake_tensor.h"
#include "fxx/shape/strides.h"
#include "fxx/shape/symbolic.h"
#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

template <class T>
std::string differs(const char* what, const T& given, const T& recorded) {
  return c10::str("has ", what, ' ', given, ", but the program was exported with ", what, ' ',
                  recorded);
}

/// Two storages may hold the same memory, as when both come from one NumPy array.
bool may_overlap(const at::Tensor& a, const at::Tensor& b) {
  if (!is_plain(a) || !is_plain(b) || is_fake(a) || is_fake(b) || a.is_meta() || b.is_meta())
    return a.has_storage() && b.has_storage() && storage_of(a) == storage_of(b);
  const auto start = [](const at::Tensor& t) {
    return reinterpret_cast<uintptr_t>(t.const_data_ptr());
  };
  return a.numel() > 0 && b.numel() > 0 && a.device() == b.device() &&
         start(a) < start(b) + spanned_bytes(b) && start(b) < start(a) + spanned_bytes(a);
}

}  // namespace

std::string describe_boxed(const c10::IValue& value) {
  if (value.isTensor()) return value.toTensor().defined() ? "a tensor" : "an undefined tensor";
  return value.isScalar() || value.isString() || value.isNone() ? format_argument(value)
                                                                : "a " + value.tagKind();
}

void InputCheck::observe(const c10::IValue& value, const Value& recorded, std::string_view name) {
  if (dimensions_.empty()) return;
  if (const TensorSpec* spec = recorded.tensor(); spec != nullptr && value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    if (tensor.is_nested() || tensor.dim() != std::ssize(spec->sizes)) return;
    for (int64_t d = 0; d < tensor.dim(); ++d) observe(tensor.sym_size(d), spec->sizes[d], name);
  } else if (recorded.number() && recorded.number()->isSymInt() &&
             (value.isInt() || value.isSymInt())) {
    observe(value.toSymInt(), recorded.number()->toSymInt(), name);
  }
}

void InputCheck::observe(const c10::SymInt& number, const c10::SymInt& recorded,
                         std::string_view name) {
  const Expr* expr = original_expr_of(recorded);
  const std::optional<Affine> form = expr != nullptr ? Affine::of(*expr) : std::nullopt;
  if (form && find(form->symbol) == nullptr)
    known_.push_back({form->symbol, (number - form->offset) / form->scale, name});
}

const InputCheck::Known* InputCheck::find(const Expr* symbol) const {
  const auto* found = std::ranges::find(known_, symbol, &Known::symbol);
  return found != known_.end() ? found : nullptr;
}

std::optional<c10::SymInt> InputCheck::expected(const c10::SymInt& recorded) const {
  const Expr* expr = original_expr_of(recorded);
  if (expr == nullptr) return recorded;
  bool complete = true;
  const auto value_of = [&](const Expr* symbol) -> c10::Scalar {
    const Known* known = find(symbol);
    complete = complete && known != nullptr;
    return known != nullptr ? known->value : symbol->typical;
  };
  const c10::Scalar value = expr->value(value_of, evaluate_symbolic);
  return complete ? std::optional(value.toSymInt()) : std::nullopt;
}

InputCheck::Mismatch InputCheck::mismatch(const c10::IValue& value, const Value& recorded) const {
  const TensorSpec* spec = recorded.tensor();
  if (spec != nullptr && value.isTensor() && value.toTensor().defined())
    return mismatch(value.toTensor(), *spec);
  if (spec == nullptr && (value.isInt() || value.isSymInt()))
    return mismatch(value.toSymInt(), recorded.number()->toSymInt());
  return c10::str("is ", describe_boxed(value), ", but the program was exported with ",
                  spec != nullptr ? "a tensor" : "an integer");
}

InputCheck::Mismatch InputCheck::mismatch(const c10::SymInt& number,
                                          const c10::SymInt& recorded) const {
  const std::optional<c10::SymInt> wanted = expected(recorded);
  const Expr* expr = original_expr_of(recorded);
  if (expr == nullptr) return number == recorded ? Mismatch() : c10::str("must be ", recorded);
  const std::optional<Affine> form = Affine::of(*expr);
  const Known* known = form ? find(form->symbol) : nullptr;
  if (wanted && number != *wanted) {
    if (known == nullptr) return c10::str("must be ", expr->str(), ", which is ", *wanted);
    return c10::str("must be ", expr->str(), ", and '", known->source, "' makes that ", *wanted);
  }
  for (const Program::Dimension& dimension : dimensions_) {
    if (known == nullptr || original_expr_of(dimension.symbol) != known->symbol) continue;
    const int64_t least = dimension.admits_small ? 0 : dimension.min;
    const bool is_low = known->value < least;
    if (!is_low && known->value <= dimension.max) continue;
    return c10::str("is ", expr->str(), ", and ", known->symbol->symbol, " must be ",
                    is_low ? "at least " : "at most ", is_low ? least : dimension.max);
  }
  return std::nullopt;
}

InputCheck::Mismatch InputCheck::mismatch(const at::TensorBase& tensor,
                                          const TensorSpec& recorded) const {
  using Shape = c10::SymIntArrayRef;
  if (tensor.is_nested()) return "is a nested tensor";
  if (tensor.layout() != recorded.format.layout)
    return differs("layout", layout_name(tensor.layout()), layout_name(recorded.format.layout));
  if (Format::of(tensor) != recorded.format)
    return "has other blocks, dense dimensions or index types than the program was exported with";
  const Shape sizes = tensor.sym_sizes();
  if (sizes.size() != recorded.sizes.size()) return differs<Shape>("shape", sizes, recorded.sizes);
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (!recorded.sizes[d].is_heap_allocated()) {
      if (sizes[d] != recorded.sizes[d]) return differs<Shape>("shape", sizes, recorded.sizes);
    } else if (const Mismatch reason = mismatch(sizes[d], recorded.sizes[d])) {
      return c10::str("has shape ", sizes, ", but its dimension ", d, ' ', *reason);
    }
  }
  if (tensor.scalar_type() != recorded.dtype) {
    return differs("dtype", dtype_name(tensor.scalar_type()), dtype_name(recorded.dtype));
  }
  if (tensor.device() != recorded.device)
    return differs("device", tensor.device(), recorded.device);
  if (!strides_matter_ || is_formatted(tensor)) return std::nullopt;
  Sizes strides;
  for (size_t d = 0; d < sizes.size(); ++d)
    strides.push_back(expected(recorded.strides[d]).value_or(tensor.sym_strides()[d]));
  if (strides_agree(sizes, tensor.sym_strides(), strides)) return std::nullopt;
  return differs<Shape>("strides", tensor.sym_strides(), strides) +
         ", and the model depends on the layout of its tensors";
}

std::optional<std::string> find_misfit(const Program& program, size_t first,
                                       c10::ArrayRef<c10::IValue> values, Strides strides) {
  InputCheck check(program.dimensions, program.sensitivity.strides && strides != Strides::Any);
  const auto inputs = std::span(program.inputs).subspan(first, values.size());
  for (size_t i = 0; i < values.size(); ++i)
    check.observe(values[i], inputs[i].placeholder->value, inputs[i].path);
  for (size_t i = 0; i < values.size(); ++i) {
    if (inputs[i].fixed) continue;
    if (const InputCheck::Mismatch reason = check.mismatch(values[i], inputs[i].placeholder->value))
      return c10::str(inputs[i].kind == InputKind::User ? "the argument '" : "the module's '",
                      inputs[i].path, "' ", *reason);
  }
  return std::nullopt;
}

std::optional<std::string> find_shared_update(const Program& program, const Stack& inputs) {
  for (const auto& [updated, in_place] : program.updates) {
    for (size_t i = 0; in_place && updated < inputs.size() && i < inputs.size(); ++i) {
      if (i == updated || !inputs[i].isTensor() || program.inputs[i].placeholder->uses().empty() ||
          !may_overlap(inputs[i].toTensor(), inputs[updated].toTensor()))
        continue;
      return c10::str("'", program.inputs[updated].path,
                      "', which the program changes, shares its memory with '",
                      program.inputs[i].path, "'. Pass a clone");
    }
  }
  return std::nullopt;
}

}  // namespace fxx
