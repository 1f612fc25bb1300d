#include "fxx/archive/value_reader.h"

#include "fxx/record/program.h"
#include "fxx/shape/symbolic.h"

namespace fxx::archive {

TensorSpec read_tensor_spec(const Json& meta, c10::function_ref<c10::SymInt(const Json&)> number) {
  TensorSpec spec{{},
                  {},
                  number(field(meta, "storage_offset")),
                  decode<c10::ScalarType>(field(meta, "dtype")),
                  device(field(meta, "device")),
                  flag(field(meta, "requires_grad")),
                  {decode<c10::Layout>(field(meta, "layout"))}};
  const Json::array_t& sizes = items(field(meta, "sizes"));
  const Json::array_t& strides = items(field(meta, "strides"));
  if (sizes.size() != strides.size())
    throw Error("a tensor has ", sizes.size(), " sizes and ", strides.size(), " strides");
  for (size_t d = 0; d < sizes.size(); ++d) {
    spec.sizes.push_back(number(sizes[d]));
    spec.strides.push_back(number(strides[d]));
    if (spec.sizes[d].maybe_as_int().value_or(0) < 0 ||
        spec.strides[d].maybe_as_int().value_or(0) < 0)
      throw Error("a tensor has a negative size or stride");
  }
  spec.requires_grad =
      spec.requires_grad && (c10::isFloatingType(spec.dtype) || c10::isComplexType(spec.dtype));
  return spec;
}

ValueReader::ValueReader(const Json& model) : ranges_(field(model, "range_constraints")) {
  if (const Json* extension = optional_field(model, "fxx"))
    names_ = &field(*extension, "symbol_names");
}

TensorSpec ValueReader::tensor(const Json& meta) {
  return read_tensor_spec(
      meta, [&](const Json& size) { return number(size, NumberKind::Int).toSymInt(); });
}

c10::Scalar ValueReader::number(const Json& choice, NumberKind kind) {
  const auto& [tag, value] = Choice(choice);
  if (tag != "as_expr") {
    if (kind == NumberKind::Int) return integer(value);
    return kind == NumberKind::Bool ? c10::Scalar(flag(value)) : c10::Scalar(real(value));
  }
  const std::string& source = text(field(value, "expr_str"));
  const std::string key = static_cast<char>(kind) + source;
  if (const auto known = numbers_.find(key); known != numbers_.end()) return known->second;

  const Expr* expr = nullptr;
  try {
    expr = parse_expression(source, *pool_, *this);
    if (expr->kind != kind) throw Error("an expression has the wrong type");
  } catch (const Error&) {
    // What looks like sympy's text may use a function that fxx lacks. Anything else is damage.
    if (in_inputs_ || source.find_first_of("[\"\n;") != std::string::npos ||
        source.find("__") != std::string::npos)
      throw;
    expr = pool_->symbol(kind);
  }
  const Json* hint = optional_field(value, "hint");
  if (const std::optional<Affine> form = Affine::of(*expr);
      hint && form && kind == NumberKind::Int && !form->symbol->example) {
    const c10::Scalar shifted = evaluate(Builtin::Sub, integer(Choice(*hint).value), form->offset);
    pool_->set_example(form->symbol, evaluate(Builtin::FloorDiv, shifted, form->scale));
  }
  return numbers_.emplace(key, Symbolic::scalar(pool_, expr)).first->second;
}

const Expr* ValueReader::symbol(const std::string& name, NumberKind kind) {
  const Expr*& known = symbols_[name];
  if (known != nullptr) return known;
  Program::Dimension dimension;
  const Json* range = optional_field(ranges_, name);
  if (const Json* min = range ? optional_field(*range, "min_val") : nullptr)
    dimension.min = integer(*min);
  if (const Json* max = range ? optional_field(*range, "max_val") : nullptr)
    dimension.max = integer(*max);
  if (dimension.min > dimension.max) throw Error("the range of '", name, "' is empty");
  if (!in_inputs_ || kind != NumberKind::Int) return known = pool_->symbol(kind);

  const Json* own = names_ != nullptr ? optional_field(*names_, name) : nullptr;
  known = pool_->symbol(kind, range_of(dimension), {}, own != nullptr ? text(*own) : name);
  dimension.symbol = Symbolic::scalar(pool_, known).toSymInt();
  dimensions_.push_back(std::move(dimension));
  return known;
}

std::vector<Program::Dimension> ValueReader::end_inputs() {
  in_inputs_ = false;
  return std::move(dimensions_);
}

}  // namespace fxx::archive
