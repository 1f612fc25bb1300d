// Whose code a function is. The table is in `fxx/_authors.py`.
#pragma once

#include "fxx/python/cpython/python.h"

namespace fxx {

/// fxx counts as PyTorch, and NumPy as Python.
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

}  // namespace fxx
