"""zeroimpl's benchmarks. `python -m benchmarks`, from the root of a clone, lists the subjects.

`harness` has what they share, and each other folder has the subjects of one area. A subject is a
module with a `main(argv)` and a line in `__main__.py`. docs/reference/benchmarks.md has the
figures.
"""
