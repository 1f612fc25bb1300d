// What stands behind a compiled function or module: its cache of entries.
#pragma once

#include "fxx/cpython/native_type.h"

namespace fxx::compile {

struct Call;
struct Entry;

class Compiled {
 public:
  /// How many times a function may be captured before further calls run eagerly.
  static constexpr size_t kMaxCaptures = 32;

  /// `backend` takes an `fxx.Graph` and example inputs. It is None for the executor.
  void initialize(py::object function, py::object backend, bool fullgraph);
  py::object call(const py::args& args, const py::kwargs& kwargs);

  /// The graphs, guards and refusals of the entries, oldest first, and the cause of each recapture.
  py::tuple report() const;
  /// How many calls have run from the cache.
  size_t hits() const { return hits_; }
  void reset();

  template <class F>
  void references(const F& f) const {
    f(function_);
    f(backend_);
    for_each_compiled(f);
  }
  void clear();

 private:
  py::object capture(const Call& call);
  py::object decline(const Call& call, const std::string& refusal);
  bool has_room();
  void for_each_compiled(const std::function<void(py::handle)>& f) const;

  py::object function_;
  py::object backend_;
  bool fullgraph_ = false;
  /// The one that was used last comes first. Calls on other threads hold their own references.
  std::vector<std::shared_ptr<const Entry>> entries_;
  size_t captures_ = 0;
  size_t hits_ = 0;
  std::vector<std::string> recompiles_;
  std::vector<std::string> other_refusals_;
};

/// For the node `run_python` of the graph that is running.
py::tuple call_opaque(size_t index, const py::tuple& tensors);

}  // namespace fxx::compile
