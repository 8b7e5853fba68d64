"""Images with their labels or masks, and the arrays that a network is fed from them."""
