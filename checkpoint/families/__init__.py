"""What each family of models stores."""
