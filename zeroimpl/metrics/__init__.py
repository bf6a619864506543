"""What a run counts and reports about itself. `engine.monitoring` connects it to an engine."""
