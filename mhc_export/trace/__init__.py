"""Finds a model's inputs and their dynamic axes, and records its graph with torch.export."""
