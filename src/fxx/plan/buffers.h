// While a plan is made, a tensor that a call will compute is a *stand-in*: an ordinary tensor whose
// storage has no memory, and names a buffer. So ATen's own view operators work out its views.
// Any other tensor is a constant.
#pragma once

#include <c10/util/FunctionRef.h>
#include <c10/util/flat_hash_map.h>

#include <map>

#include "fxx/plan/layout.h"
#include "fxx/plan/plan.h"

namespace fxx::plan {

class Buffers {
 public:
  /// A stand-in that spans a new buffer.
  at::Tensor add(const Layout& layout, Buffer::Kind kind = Buffer::Kind::Arena);
  static bool is_stand_in(const at::Tensor& tensor);

  /// A constant gets its buffer when it is first asked for.
  BufferId id_of(const at::Tensor& tensor);
  View view_of(const at::Tensor& tensor);
  kernels::BufferRef place_of(const at::Tensor& tensor);
  Buffer& operator[](const at::Tensor& tensor) { return all_[id_of(tensor)]; }

  size_t size() const { return all_.size(); }
  std::vector<Buffer> take() { return std::move(all_); }

 private:
  std::vector<Buffer> all_;
  ska::flat_hash_map<const c10::StorageImpl*, std::pair<BufferId, c10::Storage>> ids_;
};

/// Constants in the form that a kernel wants, shared by the plans of one program.
class Weights {
 public:
  /// What `make` gives. It must depend only on `sources`, of which some may be undefined, and on
  /// what `form` says.
  at::Tensor derived(std::string form, std::vector<at::Tensor> sources,
                     c10::function_ref<at::Tensor()> make);
  /// Forgets those that no plan holds.
  void trim();

 private:
  struct Entry {
    at::Tensor tensor;
    std::vector<at::Tensor> sources;  ///< So that their addresses stay theirs.
  };
  std::map<std::pair<std::string, std::vector<int64_t>>, Entry> entries_;
};

}  // namespace fxx::plan
