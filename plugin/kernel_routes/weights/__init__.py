"""The weight store: packed weights, their updates, and the freed tensors that show them."""
