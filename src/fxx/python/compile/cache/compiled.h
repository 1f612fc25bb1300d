// What stands behind a compiled function or module.
//
// A call is a chain of segments. Each comes from the cache or is captured, and ends in the result
// or at a break. There its frames are resumed, run that one instruction for real, and are frozen
// again as the inputs of the next segment.
#pragma once

#include <optional>

#include "fxx/python/cpython/native_type.h"

namespace fxx::compile {

class Cache;

class Compiled {
 public:
  struct Options {
    /// It takes an `fxx.Graph`, example inputs, and the dimensions that vary in each. It is None
    /// for the executor.
    py::object backend;
    bool fullgraph = false;
    std::optional<bool> dynamic;
  };

  void initialize(py::object function, Options options);
  py::object call(const py::args& args, const py::kwargs& kwargs);

  /// See `Cache`.
  py::tuple report() const;
  size_t hits() const;
  void reset();

  template <class F>
  void references(const F& f) const {
    f(function_);
    f(options_.backend);
    for_each_compiled(f);
  }
  void clear();

 private:
  void for_each_compiled(const std::function<void(py::handle)>& f) const;

  py::object function_;
  Options options_;
  std::shared_ptr<Cache> cache_;  ///< A call keeps its own reference, since `reset` may come.
};

/// For the node `run_python` of the graph that is running.
py::tuple call_opaque(size_t index, const py::tuple& values);

}  // namespace fxx::compile
