// Whether the inputs of one call fit what a graph was recorded for.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "fxx/record/program.h"

namespace fxx {

struct Expr;

/// Each answer is the end of a sentence that starts with the input's name, or nothing if it fits.
class InputCheck {
 public:
  using Mismatch = std::optional<std::string>;

  InputCheck(std::span<const Program::Dimension> dimensions, bool strides_matter)
      : dimensions_(dimensions), strides_matter_(strides_matter) {}

  /// Learns the symbols that the value decides. Show it every input before asking about any.
  void observe(const c10::IValue& value, const Value& recorded, std::string_view name);
  Mismatch mismatch(const c10::IValue& value, const Value& recorded) const;
  Mismatch mismatch(const at::TensorBase& tensor, const TensorSpec& recorded) const;
  Mismatch mismatch(const c10::SymInt& number, const c10::SymInt& recorded) const;
  /// The value of a recorded number in this call. Nothing if it has a symbol that no input decides.
  std::optional<c10::SymInt> expected(const c10::SymInt& recorded) const;

 private:
  struct Known {
    const Expr* symbol;
    c10::SymInt value;
    std::string_view source;
  };
  void observe(const c10::SymInt& number, const c10::SymInt& recorded, std::string_view name);
  const Known* find(const Expr* symbol) const;

  std::span<const Program::Dimension> dimensions_;
  bool strides_matter_;
  c10::SmallVector<Known, 4> known_;
};

/// For a message.
std::string describe_boxed(const c10::IValue& value);

enum class Strides : uint8_t { AsTheProgramNeeds, Any };

/// Why `values`, which are those of the inputs from `first` on, do not fit. The caller has compared
/// those that may not vary.
std::optional<std::string> find_misfit(const Program& program, size_t first,
                                       c10::ArrayRef<c10::IValue> values,
                                       Strides strides = Strides::AsTheProgramNeeds);

/// A functional graph would not let one input see what is written to another. This says which two
/// of the first `inputs` share their memory in that way.
std::optional<std::string> find_shared_update(const Program& program, const Stack& inputs);

}  // namespace fxx
