#include "fxx/shape/probe.h"

#include <ATen/core/function_schema.h>

#include <algorithm>
#include <cmath>

#include "fxx/ir/interrupts.h"
#include "fxx/ir/refusal.h"
#include "fxx/shape/fake_tensor.h"
#include "fxx/shape/strides.h"
#include "fxx/shape/symbolic.h"
#include "fxx/shape/tensors.h"

namespace fxx {
namespace {

using Tensors = std::vector<at::Tensor>;

/// One call with static sizes.
struct Sample {
  ska::flat_hash_map<const Expr*, int64_t> moved;  ///< Other symbols are as in the example.
  Tensors arguments;
  Stack results;
  Tensors tensors;

  c10::Scalar value_of(const Expr* expr) const {
    return expr->value([&](const Expr* symbol) {
      const auto found = moved.find(symbol);
      return found != moved.end() ? found->second : symbol->example.value_or(symbol->typical);
    });
  }

  c10::IValue make_static(const c10::IValue& value) {
    if (is_symbolic(value)) {
      const c10::Scalar number = value.toScalar();
      return number.isSymbolic() ? value_of(Symbolic::of(number).expr()) : number;
    }
    if (value.isSymIntList() && !value.isIntList()) {
      c10::List<int64_t> numbers;
      for (const c10::IValue& item : value.toListRef())
        numbers.push_back(make_static(item).toInt());
      return numbers;
    }
    return map_tensors(value, [&](const at::Tensor& tensor) {
      if (!is_fake(tensor)) return arguments.emplace_back(tensor);
      TensorSpec spec = TensorSpec::of(tensor);
      spec.requires_grad = false;
      for (Sizes* numbers : {&spec.sizes, &spec.strides}) {
        for (c10::SymInt& number : *numbers) number = make_static(number).toInt();
      }
      TORCH_CHECK(std::ranges::all_of(spec.sizes, [](auto& n) { return n >= 0; }), "negative size");
      const at::Tensor whole = make_fake(spec);
      whole._set_conj(tensor.is_conj());
      return arguments.emplace_back(whole);
    });
  }
};

class Prober {
 public:
  Prober(const Operator& op, c10::ArrayRef<c10::IValue> arguments,
         const std::shared_ptr<ExprPool>& pool, StaticInference infer)
      : op_(op), arguments_(arguments), pool_(pool), infer_(infer) {
    for (const c10::IValue& value : arguments) collect(value);
    has_example_ = std::ranges::all_of(symbols_, [](auto* s) { return s->example.has_value(); });
    // The example's own error is eager's. One for sizes that were made up would mislead.
    samples_.emplace_back();
    if (has_example_) {
      run(samples_[0]);
    } else if (!try_to_run(samples_[0])) {
      // An index from data may be out of range at its typical value.
      for (const Expr* symbol : symbols_) {
        if (!symbol->example)
          samples_[0].moved[symbol] = std::llround(std::max(symbol->range.low, 0.0));
      }
      samples_[0].arguments.clear();
      if (!try_to_run(samples_[0])) refuse(Reason::SizeFromData, op.path());
    }
  }

  void vary_symbols() {
    for (const Expr* symbol : symbols_) {
      const int64_t usual = samples_[0].value_of(symbol).toLong();
      std::vector<const Expr*> alike;
      std::ranges::copy_if(symbols_, std::back_inserter(alike), [&](const Expr* other) {
        return samples_[0].value_of(other).toLong() == usual;
      });
      const auto least = static_cast<int64_t>(std::max(symbol->range.low, 1.0));
      // A multiple keeps what divides the size, and its successor breaks what happened to.
      for (const int64_t value : {std::max<int64_t>(usual, 1) * 12, usual + 1, least}) {
        if (value == usual) continue;
        // The operator may need sizes to be equal, which nothing has said so far.
        if ((!vary({&symbol, 1}, value) || usual == 0) && alike.size() > 1 && symbol == alike[0])
          vary(alike, value);
      }
    }
    // Any other result goes to the program as a plain value.
    const auto is_plain_value = [](const c10::IValue& result) {
      return !result.isTensor() && !is_tensor_list(result) && !result.isNone() &&
             !is_symbolic(result);
    };
    if (std::ranges::any_of(samples_[0].results, is_plain_value)) fix(symbols_);
  }

  Stack results(c10::ArrayRef<Sizes> known) {
    Stack results;
    size_t next = 0;
    for (const c10::IValue& result : samples_[0].results) {
      results.push_back(map_tensors(result, [&](const at::Tensor&) {
        const size_t i = next++;
        return make_result(i, i < known.size() ? known[i] : generalize(i, &at::Tensor::sym_sizes));
      }));
    }
    return results;
  }

 private:
  void collect(const c10::IValue& value) {
    if (value.isList()) {
      for (const c10::IValue& item : value.toListRef()) collect(item);
    } else if (value.isTensor() && value.toTensor().defined()) {
      for (const c10::SymInt& size : value.toTensor().sym_sizes()) collect(size);
    } else if (value.isSymInt() && value.toScalar().isSymbolic()) {
      candidates_.push_back(value.toSymInt());
      Symbolic::of(value.toScalar()).expr()->collect_symbols(symbols_);
      std::erase_if(symbols_, [](const Expr* symbol) { return symbol->kind != NumberKind::Int; });
    }
  }

  void run(Sample& sample) {
    const ExprPool::Trial forgetful(*pool_);
    Stack arguments;
    for (const c10::IValue& value : arguments_) arguments.push_back(sample.make_static(value));
    sample.results = infer_(arguments);
    sample.tensors = tensors_in(sample.results);
  }

  bool try_to_run(Sample& sample) {
    const RefusalLog unheard([] { return Origin(); });
    try {
      run(sample);
      return true;
    } catch (const std::exception&) {
      raise_if_interrupt(std::current_exception());
      return false;
    }
  }

  bool vary(std::span<const Expr* const> symbols, int64_t value) {
    Sample sample{.moved = samples_[0].moved};
    for (const Expr* symbol : symbols) sample.moved[symbol] = value;
    if (!try_to_run(sample)) return false;
    if (sample.tensors.size() != samples_[0].tensors.size()) {
      fix(symbols);
    } else if (std::ranges::equal(sample.tensors, samples_[0].tensors, {}, &at::Tensor::dim,
                                  &at::Tensor::dim)) {
      samples_.push_back(std::move(sample));
    }
    return true;
  }

  void fix(std::span<const Expr* const> symbols) {
    if (!has_example_) refuse(Reason::SizeFromData, op_.path());
    for (const Expr* symbol : symbols) Symbolic(pool_, symbol).fix();
  }

  /// The sizes or the strides of a result.
  Sizes generalize(size_t result, c10::SymIntArrayRef (at::TensorBase::*read)() const) {
    Sizes numbers;
    for (size_t d = 0; d < (samples_[0].tensors[result].*read)().size(); ++d) {
      Sizes seen;
      for (const Sample& sample : samples_) seen.push_back((sample.tensors[result].*read)()[d]);
      numbers.push_back(explain(seen));
    }
    return numbers;
  }

  /// A number that has the value `seen[i]` in sample `i`.
  c10::SymInt explain(const Sizes& seen) {
    if (seen[0].is_symbolic()) return seen[0];  // The data decides.
    const auto is_always = [&](const auto& value_in) {
      return std::ranges::equal(samples_, seen, [&](const Sample& sample, const c10::SymInt& n) {
        return n.maybe_as_int() == value_in(sample);
      });
    };
    if (is_always([&](const Sample&) { return seen[0].expect_int(); })) return seen[0];
    for (const c10::SymInt& candidate : candidates_) {
      const Expr* expr = expr_of(candidate);
      if (expr && is_always([&](const Sample& s) { return s.value_of(expr).toLong(); }))
        return candidate;
    }
    const std::optional<c10::Scalar> example(seen[0].expect_int());
    const Expr* symbol =
        pool_->symbol(NumberKind::Int, {.low = 0}, has_example_ ? example : std::nullopt);
    for (size_t i = 0; i < seen.size(); ++i) samples_[i].moved.emplace(symbol, typical(seen[i]));
    return candidates_.emplace_back(Symbolic::scalar(pool_, symbol).toSymInt());
  }

  Sizes strides_of(size_t result, const Sizes& sizes) {
    // Dimensions of size 1 say little about the order, so the largest sample is asked.
    const auto telling = [&](const Sample& sample) {
      const at::Tensor tensor = typical(sample.tensors[result]);
      return std::ranges::count_if(tensor.sizes(), [](int64_t n) { return n > 1; });
    };
    const at::Tensor best =
        typical(std::ranges::max_element(samples_, {}, telling)->tensors[result]);
    if (!best.is_non_overlapping_and_dense()) return generalize(result, &at::Tensor::sym_strides);
    return best.is_contiguous() ? dense_strides(sizes)
                                : strides_like(sizes, best.sizes(), best.strides());
  }

  at::Tensor make_result(size_t index, const Sizes& sizes) {
    // With nothing to compute, an operator such as dropout returns its input.
    const auto filled = std::ranges::find_if(
        samples_, [&](const Sample& sample) { return typical(sample.tensors[index]).numel() > 0; });
    const Sample& first = filled != samples_.end() ? *filled : samples_[0];
    const at::Tensor& model = first.tensors[index];
    const Tensors originals = tensors_in(arguments_);
    const auto same =
        std::ranges::find_if(first.arguments, [&](auto& t) { return t.is_same(model); });
    const auto base = std::ranges::find_if(first.arguments, [&](const at::Tensor& tensor) {
      return tensor.storage().unsafeGetStorageImpl() == model.storage().unsafeGetStorageImpl();
    });
    if (same != first.arguments.end() && !op_.schema().is_mutable())
      return originals[same - first.arguments.begin()];

    TensorSpec spec = TensorSpec::of(model);
    spec.sizes = sizes;
    if (!is_formatted(model)) spec.strides = strides_of(index, sizes);
    at::Tensor result = base != first.arguments.end()
                            ? make_fake(originals[base - first.arguments.begin()].storage(), spec)
                            : make_fake(spec);
    result._set_conj(model.is_conj());
    result._set_neg(model.is_neg());
    if (same == first.arguments.end()) return result;
    // The operator wrote to an argument, and may have reshaped it.
    const at::Tensor& original = originals[same - first.arguments.begin()];
    original.unsafeGetTensorImpl()->set_sizes_and_strides(result.sym_sizes(), result.sym_strides(),
                                                          result.sym_storage_offset());
    return original;
  }

  const Operator& op_;
  c10::ArrayRef<c10::IValue> arguments_;
  const std::shared_ptr<ExprPool>& pool_;
  StaticInference infer_;
  std::vector<const Expr*> symbols_;
  bool has_example_;
  Sizes candidates_;
  std::vector<Sample> samples_;  ///< The first is the example.
};

}  // namespace

Stack probe(const Operator& op, c10::ArrayRef<c10::IValue> arguments,
            const std::shared_ptr<ExprPool>& pool, StaticInference infer,
            c10::ArrayRef<Sizes> known) {
  Prober prober(op, arguments, pool, infer);
  if (known.empty()) prober.vary_symbols();
  return prober.results(known);
}

}  // namespace fxx
