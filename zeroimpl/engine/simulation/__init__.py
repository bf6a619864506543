"""Predicts a rank's buffers and traffic by running the real `Runtime` on tensors without memory.

`zeroimpl.forecast` and `zeroimpl estimate` both use it. Start with `simulator.py`.

    events.py      a micro-batch as a list of events, which stands in for the model
    fakes.py       stand-ins for the device, the network, the disk and the arithmetic
    worker.py      the jobs of an overlapped update, on the engine's own `JobQueue`
    simulator.py   replays the events on a `Runtime`, and reads its counters
"""
