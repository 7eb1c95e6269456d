"""The compiled engine: it writes LLVM code for a plan, at this machine's vector width."""
