"""What each rank holds, and how ranks fail together."""
