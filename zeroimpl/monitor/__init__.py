"""What an engine reports about itself. Start with `monitor.py`, which the engine calls.

monitor      wraps each forward, backward and step
reporter     prints and writes the reports that the config asks for, with the help of `timers`,
             `flops` and `writers`
memory       says what holds a rank's memory, in a report or after an out-of-memory error
capacity     checks at start-up that the model state fits in host memory and on disk
tracer       records a trace of all ranks, which `trace_file` writes
"""
