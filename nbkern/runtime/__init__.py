"""The GPU context, the compiler, the compile cache and launches."""
