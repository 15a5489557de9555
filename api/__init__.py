"""The Python API: wires the parts together."""
