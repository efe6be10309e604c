"""What a run writes: exports, metrics and model cards."""
