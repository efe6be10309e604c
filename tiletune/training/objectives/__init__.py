"""What a run minimizes. The trainer knows an objective by `Objective` and `Loss` alone."""
