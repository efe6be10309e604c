"""One step: its batch, its gradients and its update."""
