"""The public data sets, and downloading them."""
