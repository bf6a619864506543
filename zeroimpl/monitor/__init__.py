"""What a run reports about itself: timers, memory, FLOPs, traces and scalar writers."""
