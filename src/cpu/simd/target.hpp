#pragma once

// Wider instructions are enabled for a region of source, never by a compiler flag. Under a flag, an inline
// function from a shared header would be compiled with them too, and the linker may keep that copy for
// baseline callers. So no #include belongs inside a region, and no vector is passed by value to a function
// from outside one.

#define NYBBLE_PRAGMA(text) _Pragma(#text)

#ifdef __clang__
#define NYBBLE_PUSH_TARGET(features) \
  NYBBLE_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define NYBBLE_POP_TARGET NYBBLE_PRAGMA(clang attribute pop)
#else
#define NYBBLE_PUSH_TARGET(features) NYBBLE_PRAGMA(GCC push_options) NYBBLE_PRAGMA(GCC target(features))
#define NYBBLE_POP_TARGET NYBBLE_PRAGMA(GCC pop_options)
#endif
