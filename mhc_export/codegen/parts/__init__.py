"""The pieces that a kernel library is made of. Each module has a function `part(plan)`."""
