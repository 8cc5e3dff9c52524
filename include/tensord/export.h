#pragma once

/// Marks what libtensord exports. Every other symbol is hidden.
#define TENSORD_API __attribute__((visibility("default")))
