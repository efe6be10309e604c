"""Checkpoints: the model spec, formats, position tables, sharded load and save.

Private to tiletune. `tiletune convert` is the public interface.
"""

__all__: list[str] = []
