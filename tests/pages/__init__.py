"""What tests/test_docs.py runs the README and the docs with. The convention is described there."""
