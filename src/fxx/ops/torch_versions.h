// Where the supported versions of torch differ.
#pragma once

#include <c10/util/intrusive_ptr.h>

#include <exception>
#include <memory>
#include <string_view>

namespace fxx {

/// Whether a kernel has failed since it asked a symbolic tensor for plain sizes. Up to 2.13 it
/// turns to Python for those, and then fails in one of several other ways.
inline bool wanted_plain_sizes(const std::exception& error) {
  const std::string_view text = error.what();
  return text.find("with symbolic sizes") != std::string_view::npos ||
         text.find("cannot access PyObject") != std::string_view::npos ||
         text.find("Cannot access Python interpreter") != std::string_view::npos ||
         text.find("dispatch_on_subclass") != std::string_view::npos;
}

/// A node of autograd, in the kind of pointer that its edges have. Older versions share it, and
/// need a deleter that does not recurse.
template <class Node, class... Arguments>
auto make_autograd_node(Arguments&&... arguments) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Node>) {
    return c10::make_intrusive<Node>(std::forward<Arguments>(arguments)...);
  } else {
    return std::shared_ptr<Node>(new Node(std::forward<Arguments>(arguments)...),
                                 [](Node* node) { deleteNode(node); });
  }
}

}  // namespace fxx
