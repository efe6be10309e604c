"""Low-level file access: tensors' byte ranges, file headers and atomic writes."""
