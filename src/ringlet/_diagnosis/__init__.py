"""Looking at nodes from outside their groups, for `ringlet status` and `ringlet doctor`."""
