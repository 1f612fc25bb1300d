// What a node calls or names.
#pragma once

#include <ATen/core/ivalue.h>

#include <memory>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "fxx/ir/builtin.h"
#include "fxx/ir/name.h"

namespace c10 {
class OperatorHandle;
struct FunctionSchema;
}  // namespace c10

namespace fxx {

using Stack = std::vector<c10::IValue>;

/// A dispatcher operator. There is one instance for each, and it lives as long as the process,
/// even if the library that defined the operator goes away.
class Operator {
 public:
  static const Operator& of(const c10::OperatorHandle& handle);
  /// Finds an operator by its dispatcher name, such as `aten::add.Tensor`.
  static const Operator& named(std::string_view name);

  /// The overloads of an ATen operator such as `add`. None if there is no such operator.
  static std::vector<const Operator*> overloads(std::string_view aten_name);

  const c10::OperatorHandle& handle() const { return *handle_; }
  const c10::FunctionSchema& schema() const;
  /// The part after `torch.ops.`, such as `aten.add.Tensor` or `aten.relu.default`.
  const std::string& path() const { return path_; }
  Name node_name() const { return node_name_; }
  /// Goes through the dispatcher. Several results come as a tuple, and none as None.
  c10::IValue call(Stack arguments) const;

 private:
  explicit Operator(const c10::OperatorHandle& handle);

  const c10::OperatorHandle* handle_;
  std::string path_;
  Name node_name_;
};

/// A function that belongs to the host language, such as an `autograd.Function`'s `apply`.
class HostFunction {
 public:
  virtual ~HostFunction() = default;
  /// The dotted name by which code would call it.
  virtual const std::string& qualified_name() const = 0;
  /// Its bare name if it belongs to PyTorch or to the language, so that passes know what it does.
  virtual std::string_view operation() const = 0;
  virtual bool equals(const HostFunction& other) const = 0;
  virtual c10::IValue call(Stack arguments) const = 0;
};

/// A `call_function` has a function, and any other node a string.
using Target = std::variant<Text, const Operator*, Builtin, std::shared_ptr<const HostFunction>>;

bool same_target(const Target& a, const Target& b);
/// The dotted name by which Python code calls `target`.
std::string qualified_name(const Target& target);
/// The name that a node calling `target` asks for.
Name node_name(const Target& target);

/// Through the dispatcher, where a recorder will see it. `name` is like `aten::add.Tensor`.
inline c10::IValue call_operator(std::string_view name, Stack arguments) {
  return Operator::named(name).call(std::move(arguments));
}

}  // namespace fxx
