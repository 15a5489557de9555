"""Encoder, hypergraph, energies, fitting and calibration: tensors in, tensors out."""
