"""The sandbox that a wrapped program itself runs in, and its three ways out."""
