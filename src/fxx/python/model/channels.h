// Queues, pipes, sockets and streams. What a model reads from one is gone, and its next call gets
// something else, so neither export nor tracing may put that into a graph.
#pragma once

#include "fxx/python/cpython/step.h"

namespace fxx {

bool is_channel(py::handle value);
/// Whether it gives what another program has answered, as `subprocess.run` does.
bool runs_program(py::handle function);

/// The channel that a call or a loop reads from, or null. None stands for one that outlives any
/// call, as that of `input()` or of a socket does.
py::handle channel_read_by(const Step& step);

}  // namespace fxx
