"""`zeroimpl tune`: run a script for a few steps under each of several configs, and keep the best.

    tuner.py       the command, from the job to the written config
      search.py    which of the `candidates` to try next, and which has won (pure logic)
      trial.py     one short run under the launcher; `verdict.py` decides what came of it
        |  orders        ^  records        (`messages.py`: files in the trial's folder)
        v                |
      rank.py      runs the script; `observer.py` times its engine, and `guards.py` stops its saves

A candidate is a set of changes to the user's config (`changes.py`), which is in a file
(`config_file.py`) or is built by the script.
"""
