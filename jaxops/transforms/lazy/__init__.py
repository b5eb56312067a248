"""`lazy`, and the proofs that an optimizer treats rows apart."""

from jaxops.transforms.lazy.wrapper import lazy

__all__ = ["lazy"]
