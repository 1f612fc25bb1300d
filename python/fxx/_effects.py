"""What calling a module does besides computing its result. See passes/effects.h."""

from __future__ import annotations

from typing import NamedTuple

from torch import nn

from fxx._attributes import hooks_of

_MAY_RETURN_INPUT = (nn.Identity, nn.Flatten, nn.Unflatten, nn.modules.dropout._DropoutNd)
_HOLD_DROPOUT = (nn.RReLU, nn.MultiheadAttention, nn.RNNBase, nn.modules.dropout._DropoutNd)


class ModuleEffects(NamedTuple):
    fresh: bool = False
    known: bool = False
    writes: bool = False
    random: bool = False
    ordered: bool = False


def module_effects(module: object) -> ModuleEffects:
    if not isinstance(module, nn.Module):
        return ModuleEffects()
    parts = [module_effects(child) for child in module._modules.values()]
    # Only torch's own layers without children are understood.
    known = type(module).__module__.startswith("torch.nn.modules.") and not parts
    writes = vars(module).get("inplace") is True or any(part.writes for part in parts[:1])
    has_hooks = bool(hooks_of(module))
    updates_state = module.training and vars(module).get("track_running_stats") is True
    is_marked = vars(module).get("_is_impure", getattr(type(module), "_is_impure", False))
    return ModuleEffects(
        fresh=known and not (writes or has_hooks or isinstance(module, _MAY_RETURN_INPUT)),
        known=known and not has_hooks,
        writes=writes,
        random=module.training and isinstance(module, _HOLD_DROPOUT),
        ordered=has_hooks or updates_state or bool(is_marked) or any(p.ordered for p in parts),
    )
