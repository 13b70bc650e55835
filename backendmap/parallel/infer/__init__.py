"""Finding and proving plans, on a stand-in for the model that has none of its weights."""
