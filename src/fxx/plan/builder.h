// Collects the steps of a plan.
//
// Elementwise work is not emitted when it is asked for. It stays in an *open* fusion, which later
// work on the same shape joins, until something else needs one of its results. An open fusion reads
// only what has been emitted, so no order of closing can be wrong. Each result gets a store, and
// those that nothing reads are dropped at the end.
#pragma once

#include <list>

#include "fxx/plan/fusion.h"

namespace fxx::plan {

class Builder {
 public:
  explicit Builder(const Weights& weights) : buffers(weights) {}

  /// The fusion for a result of these sizes, or for a reduction of them along `axis`.
  Fusion& fuse(c10::IntArrayRef sizes, std::optional<int64_t> axis, bool is_double,
               c10::ArrayRef<at::Tensor> inputs);
  /// Makes sure that earlier steps compute `tensor`, for the next one to read.
  BufferId read(const at::Tensor& tensor);
  /// The same for a step in the making, which gets the tensor's place.
  kernels::BufferRef read_by(Step& step, const at::Tensor& tensor);
  void emit(Step step) { drafts_.emplace_back(std::move(step)); }

  /// The open fusion that computes the buffer of `tensor`, if there is one.
  const Fusion* formula_of(const at::Tensor& tensor);
  /// The tensor that `tensor` is the negation of, if an open fusion still says so.
  at::Tensor negated_in(const at::Tensor& tensor);

  /// `from` is broadcast, and has the same dtype or a narrower float. `to` may be a part of a new
  /// buffer.
  void copy(const at::Tensor& from, const at::Tensor& to);
  /// Emits all work that reads the old values of a buffer, which is about to be written to again.
  void prepare_write(const at::Tensor& tensor);
  /// A copy into such a buffer.
  void overwrite(const at::Tensor& from, const at::Tensor& to);
  /// `tensor` if it has that layout, and otherwise a copy.
  at::Tensor conform(const at::Tensor& tensor, const Layout& layout);
  /// Likewise for any layout whose last dimension is dense.
  at::Tensor with_dense_rows(const at::Tensor& tensor);
  /// `tensor` in a border of `value`, whose widths are given for each dimension.
  at::Tensor pad(const at::Tensor& tensor, const Dims& before, const Dims& after,
                 const c10::Scalar& value, const Layout& layout);

  /// Kernels compute in float. These two take a tensor of 16 bits there and back, and give any
  /// other as it is. What one kernel has made, the next gets unrounded, if the range stays the
  /// same.
  at::Tensor widen(const at::Tensor& tensor);
  at::Tensor narrow(const at::Tensor& tensor, c10::ScalarType dtype);
  /// Gives `tensor`, whose readers then get its rounded numbers.
  at::Tensor as_rounded(const at::Tensor& tensor);
  /// The result of `widen` if that is at hand, and otherwise `tensor`.
  at::Tensor widest(const at::Tensor& tensor) const;

  /// Emits the fusions that no work can join any more. They would keep their inputs alive, and
  /// find them out of the cache.
  void close_unread(c10::function_ref<bool(const at::Tensor&)> is_read_later);

  /// Gives `plan` the steps that its calls need, and the buffers.
  void finish(Plan& plan);

  Buffers buffers;
  const Node* node = nullptr;  ///< That is being planned.

 private:
  using Open = std::list<Fusion>::iterator;
  /// A sum over rows is complete only at the end of its fusion, which this therefore closes.
  Open producer(const at::Tensor& tensor);
  void close(Open fusion);
  void close_if(c10::function_ref<bool(const Fusion&)> is_due);

  std::list<Fusion> open_;
  /// For a buffer of 16 bits, one of floats with the same numbers in the same places.
  ska::flat_hash_map<const c10::StorageImpl*, c10::Storage> wide_twins_;
  std::vector<std::variant<Step, Fusion>> drafts_;
};

}  // namespace fxx::plan
