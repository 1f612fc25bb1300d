#include "fxx/interpreter/size_formula.h"

#include <ATen/core/Tensor.h>

#include <charconv>
#include <iomanip>

#include "fxx/shape/symbolic.h"

namespace fxx {
namespace {

constexpr size_t kLongestFormula = 256;

template <class Number>
std::optional<Number> number_in(std::string_view word) {
  Number number{};
  const auto [end, error] = std::from_chars(word.begin(), word.end(), number);
  return error == std::errc() && end == word.end() ? std::optional(number) : std::nullopt;
}

std::optional<Builtin> builtin_named(std::string_view word) {
  for (auto op = Builtin::Add; is_arithmetic(op); op = Builtin(static_cast<uint8_t>(op) + 1)) {
    if (info(op).function == word) return op;
  }
  return std::nullopt;
}

bool append_symbol(const Expr& symbol, std::span<const Program::Input> inputs, SizeFormula& words) {
  for (const Program::Input& input : inputs) {
    const Sizes sizes = sizes_of(input);
    for (size_t d = 0; d < sizes.size(); ++d) {
      const Expr* size = original_expr_of(sizes[d]);
      const std::optional<Affine> form = size != nullptr ? Affine::of(*size) : std::nullopt;
      if (!form || form->symbol != &symbol) continue;
      words.push_back(c10::str('%', input.placeholder->name().str(),
                               input.placeholder->value.tensor() ? c10::str('.', d) : ""));
      if (form->offset != 0) words.insert(words.end(), {std::to_string(form->offset), "sub"});
      if (form->scale != 1) words.insert(words.end(), {std::to_string(form->scale), "floordiv"});
      return true;
    }
  }
  return false;
}

bool append_words(const Expr& expr, std::span<const Program::Input> inputs, SizeFormula& words) {
  if (expr.depth + words.size() > kLongestFormula) return false;
  if (expr.constant) {
    std::ostringstream text;
    if (expr.kind == NumberKind::Float) {
      text << std::showpoint << std::setprecision(17) << expr.constant->toDouble();
    } else {
      text << expr.constant->toLong();
    }
    words.push_back(text.str());
    return true;
  }
  if (!expr.op) return append_symbol(expr, inputs, words);
  if (!append_words(*expr.a, inputs, words) || (expr.b && !append_words(*expr.b, inputs, words)))
    return false;
  words.emplace_back(info(*expr.op).function);
  return true;
}

std::optional<c10::Scalar> operand(std::string_view word, std::span<const Program::Input> inputs,
                                   c10::ArrayRef<c10::IValue> values) {
  if (const auto integer = number_in<int64_t>(word)) return *integer;
  if (const auto real = number_in<double>(word)) return *real;
  const size_t dot = std::min(word.find('.'), word.size());
  const auto input = std::ranges::find(inputs, word.substr(1, dot - 1), [](auto& candidate) {
    return candidate.placeholder->name().str();
  });
  if (input == inputs.end()) return std::nullopt;
  const c10::IValue& value = values[input - inputs.begin()];
  if (dot == word.size())
    return value.isInt() || value.isSymInt() ? std::optional(value.toScalar()) : std::nullopt;
  const auto d = number_in<uint16_t>(word.substr(dot + 1));
  if (!d || !value.isTensor() || value.toTensor().is_nested() || *d >= value.toTensor().dim())
    return std::nullopt;
  return value.toTensor().sym_size(*d);
}

}  // namespace

Sizes sizes_of(const Program::Input& input) {
  const Value& value = input.placeholder->value;
  if (const TensorSpec* spec = value.tensor()) return spec->sizes;
  const c10::Scalar* number = value.number();
  return number != nullptr && number->isIntegral(false) ? Sizes{number->toSymInt()} : Sizes();
}

std::optional<SizeFormula> spell_formula(const Expr& question,
                                         std::span<const Program::Input> inputs) {
  SizeFormula words;
  return append_words(question, inputs, words) ? std::optional(words) : std::nullopt;
}

bool is_well_formed(const SizeFormula& formula) {
  size_t depth = 0;
  for (const std::string& word : formula) {
    const std::optional<Builtin> op = builtin_named(word);
    if (op ? depth < info(*op).arity : !word.starts_with('%') && !number_in<double>(word))
      return false;
    depth += 1 - (op ? info(*op).arity : 0);
  }
  return depth == 1;
}

std::optional<bool> evaluate_formula(const SizeFormula& formula,
                                     std::span<const Program::Input> inputs,
                                     c10::ArrayRef<c10::IValue> values) try {
  c10::SmallVector<c10::Scalar, 4> stack;
  for (const std::string& word : formula) {
    if (const std::optional<Builtin> op = builtin_named(word)) {
      const c10::Scalar b = info(*op).arity == 2 ? stack.pop_back_val() : 0;
      stack.back() = evaluate_symbolic(*op, stack.back(), b);
    } else if (const std::optional<c10::Scalar> number = operand(word, inputs, values)) {
      stack.push_back(*number);
    } else {
      return std::nullopt;
    }
  }
  return stack.back().toBool();
} catch (const c10::Error&) {
  return std::nullopt;
}

}  // namespace fxx
