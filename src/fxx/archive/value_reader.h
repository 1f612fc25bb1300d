// The sizes, numbers and tensors that a file describes.
#pragma once

#include "fxx/archive/expression_text.h"
#include "fxx/archive/json.h"

namespace fxx::archive {

/// `number` reads a size or a stride.
TensorSpec read_tensor_spec(const Json& meta, c10::function_ref<c10::SymInt(const Json&)> number);

class ValueReader final : public Scope {
 public:
  /// `model` is the whole of `model.json`.
  explicit ValueReader(const Json& model);

  TensorSpec tensor(const Json& meta);
  c10::Scalar number(const Json& choice, NumberKind kind);
  const std::shared_ptr<ExprPool>& pool() const { return pool_; }

  /// The symbols met so far are those of the inputs. From now on a size only describes a result,
  /// so one that cannot be read is taken to be unknown.
  std::vector<Program::Dimension> end_inputs();

  const Expr* symbol(const std::string& name, NumberKind kind) override;
  const Expr* input(std::span<const Step> /*path*/) override { return nullptr; }

 private:
  const Json& ranges_;
  const Json* names_ = nullptr;  ///< Null in a file of PyTorch's.
  bool in_inputs_ = true;
  std::shared_ptr<ExprPool> pool_ = std::make_shared<ExprPool>();
  std::unordered_map<std::string, const Expr*> symbols_;
  std::unordered_map<std::string, c10::Scalar> numbers_;
  std::vector<Program::Dimension> dimensions_;
};

}  // namespace fxx::archive
