#pragma once

// IWYU pragma: begin_exports
#include "nybble/checkpoint.hpp"
#include "nybble/info.hpp"
#include "nybble/ops.hpp"
// IWYU pragma: end_exports
