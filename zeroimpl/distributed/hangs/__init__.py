"""Noticing a long wait for a peer, and reporting where every rank is. Start with `watchdog.py`.

watchdog.py    a thread that times this rank's waits, and decides when to report
diagnosis.py   collects the status of every rank through the process group's store
status.py      reads one rank's status from its Python stack
report.py      turns the statuses into text, with the likeliest cause and a remedy
"""
