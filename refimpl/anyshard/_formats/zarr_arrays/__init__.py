"""Each logical tensor as an ordinary Zarr array: in a lazy view, and in an export."""
