"""The library's own native code, as LLVM text, and the modules that load it."""
