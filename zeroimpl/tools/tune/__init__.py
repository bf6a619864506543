"""`zeroimpl tune`: trying settings on a script. The engine knows nothing of it.

    tuner               the command's course, from the job to the written config
      search            which of the `candidates` to try next, and which has won (pure logic)
      trial             one short run under the launcher; `verdict` says what came of it
        |   orders      |
        v               ^  notes
      rank              runs the script, with `watch` on its engine and `guards` on its saves

A candidate is a set of `changes` to the user's config, whose `origin` is a file or the script.
"""
