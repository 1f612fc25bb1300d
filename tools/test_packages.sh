#!/usr/bin/env bash
# Installs fxx in each way that a user would, into new environments outside the checkout.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

try_from() {
  rm -rf env
  "${PYTHON:-python3}" -m venv env
  env/bin/pip install --quiet "$1"
  env/bin/python - <<'END'
from pathlib import Path
import torch, fxx

package = Path(fxx.__file__).parent
for name in ("py.typed", "_C.pyi", "_viewer/page.js", "include/fxx/fxx.h", "lib/cmake/fxx"):
    assert (package / name).exists(), name
model, (x, y) = torch.nn.Linear(4, 2), torch.randn(2, 3, 4)
fxx.export.save(fxx.export.export(model, (x,)), "model.pt2")
compiled = fxx.compile(model, fullgraph=True)
compiled(x)
for module in (compiled, fxx.symbolic_trace(model), fxx.lower(fxx.export.load("model.pt2"))):
    torch.testing.assert_close(module(y), model(y))
END
  env/bin/fxx show model.pt2 >/dev/null
  env/bin/fxx-run model.pt2 --lower --time --runs 1 >/dev/null
  echo "$1 works: $(env/bin/fxx --version)"
}

# The wheel is built from the sdist, which tests both.
"$root/.venv/bin/python" -m build --outdir dist "$root" >build.log || { cat build.log; exit 1; }
try_from dist/*.whl
try_from "git+file://$root"
