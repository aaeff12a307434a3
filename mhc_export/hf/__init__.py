"""Everything specific to transformers. Import it only for a model that needs it."""
