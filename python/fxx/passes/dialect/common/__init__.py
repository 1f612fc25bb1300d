"""Passes under the module paths that torch.fx has for them."""
