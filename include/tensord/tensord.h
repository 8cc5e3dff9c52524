// The whole client library. Start with Client::connect, in client.h.
#pragma once

#include "tensord/client.h"
#include "tensord/dlpack.h"
#include "tensord/var_builder.h"
#include "tensord/weight_map.h"
