"""The BoTorch model, its fitting and its memory."""
