"""FAISS indexes: choosing, building, tuning and using them."""
