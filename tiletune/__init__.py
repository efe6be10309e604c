"""Fine-tune Llama 3.2 Vision at any tile size.

The commands and config keys are the public interface. Every module here is private.
"""

__all__: list[str] = []
