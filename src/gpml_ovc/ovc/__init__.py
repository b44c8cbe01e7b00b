"""Online variational conditioning on plain tensors, and the GPyTorch strategy built on it."""
