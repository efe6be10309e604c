"""Fine-tune Llama vision models at any tile size.

The commands and config keys are the public interface. Every module here is private.
"""

__all__: list[str] = []
