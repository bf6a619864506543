"""Checks the manual's links, names and programs, for tests/integration/docs/test_docs.py.

markdown     finds a page's code blocks, links and anchors
references   checks that what a page points to exists
running      runs a page's blocks in order. Start here
script       runs its `python` blocks, on the ranks
shell        runs its `sh` blocks in bash, where `python` is the fast one of `warm`
support      lists what each page needs beyond its own text, which is mostly in `fragments`
exemptions   lists the commands that CI cannot run, for which one of `checks` runs instead
"""
