"""Learning from streams that never end, judged by the certified regret of every window.

The public interface is what `__all__` lists here, and in the modules that it names.
"""

import lazy_loader

# The names in __init__.pyi are imported at their first use, so that the command can answer a
# mistake without loading JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
