"""What a run counts about itself."""
