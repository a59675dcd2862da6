"""The two forms of a weight, and the operations on them."""
