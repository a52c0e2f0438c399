"""Training on several processes: all-reduce, parameter servers, and launching them."""
