"""What `import tiletune` offers. torch is imported only once a function runs."""
