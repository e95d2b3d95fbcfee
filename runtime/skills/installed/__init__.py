"""What is installed, and the packages built for it."""
