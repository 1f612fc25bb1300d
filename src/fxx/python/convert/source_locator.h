// Which line of a Python model is running, and whose code it is. That is read off the interpreter's
// own call stack.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <span>

#include "fxx/python/cpython/frames.h"
#include "fxx/python/cpython/python.h"

namespace fxx {

/// The table is in `fxx/_authors.py`. fxx counts as PyTorch, and NumPy as Python.
enum class Author : uint8_t { User, PyTorch, PyTorchMachinery, Python, PythonMachinery };

/// It runs no Python, which could raise for Ctrl-C or let another thread in.
Author find_author(py::handle code);

inline bool is_pytorchs(Author author) {
  return author == Author::PyTorch || author == Author::PyTorchMachinery;
}

/// What machinery, such as logging, does for itself concerns no graph.
inline bool is_machinery(Author author) {
  return author == Author::PyTorchMachinery || author == Author::PythonMachinery;
}

class SourceLocator {
 public:
  /// The frames that exist now belong to the caller of the capture, and are left out.
  SourceLocator() : base_(Frame::current()) {}

  std::shared_ptr<const CallSite> now();
  std::shared_ptr<const CallSite> site_of(std::span<const Frame> frames);

 private:
  struct Level {
    py::handle code;
    std::shared_ptr<const CallSite> site;
  };

  std::shared_ptr<const Code> code_of(py::handle code);

  Frame base_;
  std::vector<Frame> frames_;
  std::vector<Level> levels_;  ///< The stack as it was last time.
  ska::flat_hash_map<const PyObject*, std::shared_ptr<const Code>> codes_;
};

}  // namespace fxx
