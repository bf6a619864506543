"""What a user's `Parameter` becomes while an engine has it."""
