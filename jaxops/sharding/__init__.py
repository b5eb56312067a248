"""What the types of arrays on a device mesh need."""
