"""A directory for PYTHONPATH, where Python finds `sitecustomize` as it starts."""
