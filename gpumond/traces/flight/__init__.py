"""PyTorch Flight Recorder dumps: which ranks missed which collective."""
