"""What a training program uses, in any framework: the loop, ways of averaging, and shares of data."""
