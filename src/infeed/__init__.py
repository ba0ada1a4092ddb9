"""Variable-length examples in, batches on devices out.

The public names are listed in `__init__.pyi`. They are imported on first use, so that `import infeed` and
`infeed --help` do not wait for Numba and Arrow.
"""

import lazy_loader

__version__ = "0.2.0"

__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name not in ("integrations", "ops")]
