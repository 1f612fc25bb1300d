#pragma once

#include "fxx/archive/package.h"
#include "fxx/fxx.h"

namespace fxx {

Model make_model(archive::Package package);

}  // namespace fxx
