"""Models, problems and emulators that the tests and the tools share. It is not installed."""
