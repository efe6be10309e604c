"""What refuses a run, or warns of it, before its first step."""
