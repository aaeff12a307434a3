"""From a plan to C++ sources, and from those to a cached library."""
